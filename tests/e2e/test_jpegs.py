"""JPEGs, of which only the crop is decoded, at the scale that it needs, and which travel as bytes."""

import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw
from safetensors.numpy import load_file
from support.jobs import TREE, lockstep, not_under_sanitizers
from support.reading import encoded, mirror_flags, read_data, record

RELEASED_RUN = Path(__file__).parents[1] / "formats" / "checkpoint-1-images"
CUDA_DOUBLES = Path(f"{TREE}.cuda_doubles.so")
RAW = "--rgb_std=1"  # Leaves pixels at 0 to 255.
NORMALIZED = ("--rgb_mean=123.68,116.78,103.94", "--rgb_std=58.4,57.1,57.4")
# The mean and the largest difference from Pillow that docs/data.md states, in levels of 255.
AT_FULL_SCALE = (0.3, 1)
AT_REDUCED_SCALE = (1, 16)


def photo(width, height, seed=0):
    """Sharp edges between any colours, on noise of every scale."""
    random = np.random.default_rng(seed)
    image = Image.new("RGB", (width, height), "grey")
    for radius in np.geomspace(max(width, height) / 3, max(width, height) / 200, 400):
        centre, colour = random.random(2) * (width, height), random.integers(256, size=3)
        ImageDraw.Draw(image).circle(tuple(centre), radius, tuple(colour))
    pixels = np.array(image, np.float32)
    for grain in (1, 4, 16, 64):
        noise = 6 * random.standard_normal((height // grain + 1, width // grain + 1), np.float32)
        pixels += np.asarray(Image.fromarray(noise).resize((width, height), Image.Resampling.BILINEAR))[..., None]
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def jpeg(image, **options):
    return encoded(image, format="JPEG", quality=90, **options)


def decoded(file):
    return Image.open(io.BytesIO(file)).convert("RGB")


def write_rec(path, files):
    path.write_bytes(b"".join(record(number % 2, file) for number, file in enumerate(files)))


def assert_within(found, expected, tolerance):
    difference = np.abs(found - expected)
    assert difference.mean() <= tolerance[0]
    assert difference.max() <= tolerance[1]


@pytest.mark.parametrize(
    ("size", "tolerance"),
    [
        ((500, 375), AT_FULL_SCALE),
        ((333, 500), AT_FULL_SCALE),
        ((1100, 1023), AT_FULL_SCALE),
        ((50, 41), AT_FULL_SCALE),
        ((1, 1), AT_FULL_SCALE),
        ((1536, 1024), AT_REDUCED_SCALE),  # The least that is decoded at 1/2.
        ((1201, 1603), AT_REDUCED_SCALE),
        ((2731, 2049), AT_REDUCED_SCALE),  # At 1/4.
        pytest.param((4099, 4205), AT_REDUCED_SCALE, marks=not_under_sanitizers),  # At 1/8.
    ],
    ids=str,
)
def test_a_centre_crop_is_within_the_stated_tolerance_of_pillows(tmp_path, size, tolerance):
    image = photo(*size)
    files = [jpeg(image, subsampling=subsampling) for subsampling in ("4:4:4", "4:2:2", "4:2:0")]
    files += [jpeg(image, progressive=True), jpeg(image.convert("L")), jpeg(image.convert("CMYK"))]
    write_rec(tmp_path / "a.rec", files)
    read = read_data(tmp_path, "a.rec", (3, 224, 224), "--image_shape=3,224,224", "--resize=256", RAW)
    np.testing.assert_array_equal(read, read.round())
    scaled = [round(side * 256 / min(size)) for side in size]
    left, top = ((side - 224) // 2 for side in scaled)
    for file, found in zip(files, read, strict=True):
        expected = decoded(file).resize(scaled, Image.Resampling.BILINEAR).crop((left, top, left + 224, top + 224))
        assert_within(found, np.asarray(expected).transpose(2, 0, 1), tolerance)


def seen_in_training(launch, file, shape, *flags):
    """One step at a rate of 1 from zero weights leaves the weights equal to the one sample."""
    (launch.folder / "one.rec").write_bytes(record(1000, file))
    data = ["--data_train=one.rec", "--image_shape={},{},{}".format(*shape), RAW]
    job = launch("-n", 1, *mirror_flags(launch.folder, np.prod(shape)), *data, "--lr=1", "--num_epochs=1", *flags)
    return job.weights["fc.weight"].reshape(shape)


@pytest.mark.parametrize(
    ("shape", "flags", "tolerance"),
    [
        ((3, 224, 224), "--random_resized_crop", (0.35, 1.1)),
        ((1, 150, 201), "--random_resized_crop", (0.35, 1.1)),
        ((3, 224, 224), "--random_crop --pad_size=100", (0.35, 1.1)),
        ((3, 224, 224), "--random_crop --max_random_rotate_angle=40 --max_random_shear_ratio=0.2", (0.35, 1.1)),
        ((3, 224, 224), "--random_resized_crop --max_random_h=20", (0.6, 3.3)),  # It mixes three roundings.
        ((3, 40, 40), "--random_crop --pad_size=20 --min_random_scale=0.6", (2, 24)),  # At a reduced scale.
    ],
    ids=str,
)
def test_a_random_crop_is_that_of_the_whole_decoded_image(launch, shape, flags, tolerance):
    file = jpeg(photo(501, 375))
    png = encoded(decoded(file), format="PNG")
    crops = []
    for seed in range(3):
        given = [*flags.split(), "--random_mirror", f"--seed={seed}"]
        crops.append(seen_in_training(launch, file, shape, *given))
        assert_within(crops[-1], seen_in_training(launch, png, shape, *given), tolerance)
    assert np.abs(crops[0] - crops[1]).mean() > 10


@pytest.mark.parametrize("flags", [(), NORMALIZED], ids=["unit", "normalized"])
def test_a_png_in_its_batch_does_not_change_a_jpegs_bits(tmp_path, flags):
    files = [jpeg(photo(90, 70, seed)) for seed in range(7)]
    png = encoded(photo(90, 70, 7), format="PNG")

    def read(files, batch):
        write_rec(tmp_path / "a.rec", files)
        given = ["--image_shape=3,31,33", f"--batch_size={batch}", "--data_nthreads=3", *flags]
        return read_data(tmp_path, "a.rec", (3, 31, 33), *given)

    expected = np.insert(read(files, 8), 3, read([png], 8)[0], axis=0)
    for batch in (8, 2):  # With 2, batches of bytes come before and after the one of floats.
        assert read([*files[:3], png, *files[3:]], batch).tobytes() == expected.tobytes()


def mixed_job(folder):
    """Most of its batches are all JPEGs, and some have the one PNG."""
    files = [jpeg(photo(60 + 9 * seed, 200 - 5 * seed, seed)) for seed in range(23)]
    write_rec(folder / "a.rec", [*files, encoded(photo(50, 50), format="PNG")])
    job = [f"--model={RELEASED_RUN}/net.model", "--data_train=a.rec", "--data_val=a.rec", "--image_shape=3,21,19"]
    job += ["--random_resized_crop", "--random_mirror", *NORMALIZED, "--lr=0.001", "--num_epochs=3"]
    return [*job, "--global_batch_size=12", "--slices=3", "--threads=1"]


def test_any_workers_and_threads_train_to_the_same_bits(launch):
    job = mixed_job(launch.folder)
    alone = launch("-n", 1, "--data_nthreads=1", *job)
    for workers, threads in [(1, 4), (3, 2)]:
        together = launch("-n", workers, f"--data_nthreads={threads}", *job)
        assert together.bits == alone.bits
        assert together.figures == alone.figures


@pytest.mark.skipif(not CUDA_DOUBLES.exists(), reason="the CUDA back end was not built: there is no toolkit")
def test_the_cuda_back_end_gets_batches_of_bytes_and_of_floats(launch):
    job = mixed_job(launch.folder)
    cuda = launch("-n", 1, "--device=cuda", *job, env={"LOCKSTEP_GPU_LIBRARY": str(CUDA_DOUBLES)})
    cpu = launch("-n", 1, "--device=cpu", *job)
    np.testing.assert_allclose(cuda.weights["fc.weight"], cpu.weights["fc.weight"], rtol=0, atol=1e-6)


@pytest.mark.parametrize("progressive", [False, True])
def test_a_cut_below_the_crop_is_an_error_that_names_the_record(launch, progressive):
    # The fingerprint decodes 16 of the records whole at start-up, and record 3 is not among them.
    files = [jpeg(photo(32, 400), progressive=progressive)] * 100
    files[3] = files[3][:-200]
    write_rec(launch.folder / "a.rec", files)
    job = launch("--data_train=a.rec", expect=2)
    assert "a.rec: record 3 at offset" in job.last_line
    assert "Premature end of JPEG file" in job.last_line


@pytest.mark.parametrize("scans", [1, 5, 9])
def test_a_cut_between_scans_is_an_error_even_with_an_end_marker(launch, scans):
    files = [jpeg(photo(32, 32), progressive=True)] * 100
    files[3] = b"\xff\xda".join(files[3].split(b"\xff\xda")[: scans + 1]) + b"\xff\xd9"
    write_rec(launch.folder / "a.rec", files)
    job = launch("--data_train=a.rec", expect=2)
    assert "a.rec: record 3 at offset" in job.last_line
    assert f"cut short after scan {scans}" in job.last_line


def test_a_run_on_images_that_the_release_began_resumes(tmp_path):
    shutil.copytree(RELEASED_RUN, tmp_path, dirs_exist_ok=True)
    shutil.copytree(tmp_path / "run", tmp_path / "other")
    resume = ["launch", "--flagfile=job.flags", "-n", 2, "--resume"]
    assert "step 7, in epoch 1" in lockstep(*resume, "--out=run", cwd=tmp_path)
    before = load_file(RELEASED_RUN / "run" / "checkpoints" / "step-000000007" / "model.safetensors")["fc.weight"]
    released = load_file(RELEASED_RUN / "final.safetensors")["fc.weight"]
    resumed = load_file(tmp_path / "run" / "model.safetensors")["fc.weight"]
    # The crops are the release's, and their pixels differ a little.
    assert np.linalg.norm(resumed - released) < 0.03 * np.linalg.norm(released - before)

    write_rec(tmp_path / "train.rec", [jpeg(photo(20, 20))] * 16)
    assert "the checkpoint's had 16 other ones" in lockstep(*resume, "--out=other", cwd=tmp_path, expect=2)
