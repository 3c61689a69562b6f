#include <gflags/gflags.h>

#include "absl/crc/crc32c.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "base/mxnet_params.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/description.h"
#include "data/class_list.h"
#include "data/idx.h"
#include "data/image.h"
#include "data/npy.h"
#include "data/npz.h"
#include "data/recordio.h"
#include "data/resample_jpeg.h"
#include "job/fields.h"
#include "job/job.h"
#include "nn/build.h"
#include "nn/fusion.h"
#include "nn/memory_plan.h"
#include "tests/fuzz/targets.h"
#include "tests/support/fixtures.h"
#include "tools/launcher/hosts_file.h"
#include "tools/selftest/cases.h"

namespace lockstep {
namespace {

using std::string_literals::operator""s;

// Tiny files, as Pillow, NumPy and gzip write them.
constexpr std::string_view kBmpHex =
    "424d46000000000000003e000000280000000200000002000000010001000000000008000000c40e0000c40e0000"
    "020000000200000000000000ffffff00c000000000000000";
constexpr std::string_view kWebpHex =
    "5249464628000000574542505650384c1b0000002f014000001f700a9ee1390acffc07de1dc8062853855944ff63"
    "0700";
constexpr std::string_view kPngHex =
    "89504e470d0a1a0a0000000d49484452000000040000000308020000003b9639910000001a49444154789c6364"
    "60e713850196909010388771c5fa6d700e0059bd055c6dc414d20000000049454e44ae426082";
constexpr std::string_view kJpegHex =
    "ffd8ffe000104a46494600010100000100010000ffdb004300281c1e231e19282321232d2b28303c64413c3737"
    "3c7b585d4964918099968f808c8aa0b4e6c3a0aadaad8a8cc8ffcbdaeef5ffffff9bc1fffffffaffe6fdfff8ff"
    "db0043012b2d2d3c353c76414176f8a58ca5f8f8f8f8f8f8f8f8f8f8f8f8f8f8f8f8f8f8f8f8f8f8f8f8f8f8f8"
    "f8f8f8f8f8f8f8f8f8f8f8f8f8f8f8f8f8f8f8f8f8f8f8ffc00011080003000403012200021101031101ffc400"
    "1500010100000000000000000000000000000004ffc4001a100100010500000000000000000000000000040102"
    "031323ffc40014010100000000000000000000000000000001ffc4001411010000000000000000000000000000"
    "0000ffda000c03010002110311003f00b31448fae9cad0087fffd9";
constexpr std::string_view kNpzHex =
    "504b03042d0000000800000021000706a06fffffffffffffffff08001400646174612e6e707901001000860000"
    "000000000049000000000000009bec17ea1b10c9c850c650ad9e925a9c5ca46ea5a05e536aa8aea3a09e965f54"
    "529498179f5f94920a12774bcc294e058a17672416a402f91a463a0ac69a3a0ab50a64032e46300000504b0102"
    "2d032d0000000800000021000706a06f4900000086000000080000000000000000000000800100000000646174"
    "612e6e7079504b0506000000000100010036000000830000000000";
constexpr std::string_view kGzippedIdxHex =
    "1f8b08000000000002036360e0606260600061664626661656360048943ee512000000";

std::string FromHex(std::string_view hex) {
  std::string bytes;
  return absl::HexStringToBytes(hex, &bytes) ? bytes : "";
}

// Exactly as long as the input, so that a sanitizer sees a read past its end.
Bytes Copy(std::string_view bytes) { return Bytes::Own(std::vector(bytes.begin(), bytes.end())); }

bool ReadLastSample(const absl::StatusOr<Array>& array) {
  if (array.ok() && array->samples() > 0) {
    std::vector<float> values(NumValues(array->sample_shape()));
    array->Read<float>(array->samples() - 1, values);
  }
  return array.ok();
}

bool ReadTensors(const absl::StatusOr<StoredTensors>& tensors) {
  for (const auto& [name, tensor] : tensors.value_or(StoredTensors())) {
    std::vector<float> values(NumValues(tensor.shape));
    tensor.Read(0, values);
  }
  return tensors.ok();
}

bool ReadDataset(const std::string& path, const proto::Job& job,
                 const std::string& index_path = "") {
  const auto dataset = OpenDataset({.path = path,
                                    .index_path = index_path,
                                    .training = true,
                                    .wanted = {{"data"}, {"label"}},
                                    .usual_shape = {3, 5, 4},
                                    .job = job});
  if (!dataset.ok()) return false;
  // Training decodes a JPEG in another way than the fingerprint does.
  if (const Dataset& data = **dataset; data.size() > 0) {
    std::vector<float> values(NumValues(data.fields()[0].shape));
    data.Read(data.size() - 1, 0, Random(1), values).IgnoreError();
  }
  return Fingerprint(**dataset).ok();
}

std::string Records() {
  // The second has the magic inside, and so is cut into frames.
  return *ImageRecord(0, {{1}}, FromHex(kPngHex)) +
         *ImageRecord(kRecordMagic, {{2}}, FromHex(kJpegHex));
}

bool RunRecordIo(std::string_view bytes) {
  static const proto::Job kStrict = JobOf("");
  static const proto::Job kLenient = JobOf(
      "--skip_damaged --random_crop --max_random_rotate_angle=90 --max_random_shear_ratio=1 "
      "--max_random_h=9");
  const std::string path = WriteTemporary("fuzz.rec", bytes);
  ReadDataset(path, kLenient);
  return ReadDataset(path, kStrict);
}

bool RunImage(std::string_view bytes) {
  const Bytes copy = Copy(bytes);
  if (const absl::StatusOr<JpegHeader> header = ReadJpegHeader(copy.view()); header.ok()) {
    const auto width = static_cast<double>(header->width);
    const auto height = static_cast<double>(header->height);
    const Shape shape = {3, 5, 19};
    std::vector<uint8_t> planes(NumValues(shape));
    ResampleJpeg(copy.view(), *header, {width / 2, height / 3, width, height / 3}, shape,
                 /*mirror=*/true, planes)
        .IgnoreError();
  }
  return DecodeImage(copy.view(), 1, /*keeps_depth=*/true).ok();
}

bool RunRecordIndex(std::string_view bytes) {
  static const proto::Job kJob = JobOf("");
  static const std::string kPath = WriteTemporary("indexed.rec", Records());
  return ReadDataset(kPath, kJob, WriteTemporary("fuzz.index", bytes));
}

bool RunDescription(std::string_view bytes) {
  const absl::StatusOr<proto::Description> description = ParseDescription(bytes);
  static const proto::Job kJob = JobOf("");
  proto::Job job = kJob;
  return description.ok() && AdoptDescribedFlags(*description, job).ok();
}

bool RunCsv(std::string_view bytes) {
  static const proto::Job kRows = JobOf("");
  static const proto::Job kWindows = JobOf("--window=2");
  const std::string path = WriteTemporary("fuzz.csv", bytes);
  ReadDataset(path, kWindows);
  return ReadDataset(path, kRows);
}

bool RunModel(std::string_view bytes) {
  const absl::StatusOr<ModelFile> file = ParseModel(bytes, "fuzz", {});
  const absl::StatusOr<Graph> graph =
      file.ok() ? BuildGraph(*file, {.invent_missing = true}) : file.status();
  return graph.ok() &&
         !MemoryPlan::Of(Fused(*graph), /*training=*/true, /*redoes=*/true).nodes.empty();
}

bool RunHosts(std::string_view bytes) {
  const absl::StatusOr<std::vector<Host>> hosts = ParseHosts(bytes);
  for (const Host& host : hosts.value_or(std::vector<Host>())) {
    // What is accepted is safe to hand to ssh, and reads back as itself.
    if (host.name.starts_with('-') ||
        host.Label().find_first_of(" \n'\"$`;") != std::string::npos ||
        ParseHosts(host.Label())->front().Label() != host.Label())
      abort();
  }
  return hosts.ok() && AssignHosts(*hosts, 3, 2).ok();
}

bool RunFlagFile(std::string_view bytes) {
  if (bytes.find("flagfile") != std::string_view::npos) return false;  // It would read other files.
  const gflags::FlagSaver saver;
  return ParseCommandLine({{"--flagfile=" + WriteTemporary("fuzz.flags", bytes)}}, JobFlagNames())
             .ok() &&
         JobFromFlags().ok();
}

// With its checksum, or nothing would get past that.
bool RunManifest(std::string_view body) {
  return ParseManifest(body).ok() ||
         ParseManifest(absl::StrFormat("lockstep-checkpoint 1 crc32c=%08x\n%s",
                                       static_cast<uint32_t>(absl::ComputeCrc32c(body)), body))
             .ok();
}

std::string SafetensorsSeed() {
  const std::string header =
      R"({"w":{"dtype":"F16","shape":[2,1],"data_offsets":[0,4]},"__metadata__":{}})";
  return absl::StrCat(BytesOf(uint64_t{header.size()}), header, "abcd");
}

}  // namespace

std::vector<FuzzTarget> FileTargets() {
  std::vector<std::string> models = {std::string(*BuiltInModel("resnet18")),
                                     std::string(*BuiltInModel("lstm"))};
  for (const LayerCase& layer : LayerCases()) models.push_back(layer.model);
  const std::array<uint32_t, 20> params = {0x112, 0, 0, 0, 1, 0, 0xF993FAC9, 0, 1, 1,
                                           0,     1, 0, 0, 7, 1, 0,          4, 0, 0x775f6377};
  return {
      {"hosts", RunHosts, {"a\nme@b:2222 slots=4 # note\r\n[::1]:22 max_slots=2\nfe80::1%eth0\n"}},
      {"flags",
       RunFlagFile,
       {"--lr=0.1 # why\n--data-train 'a b'\n--noshuffle\n--rgb_mean=1,2,3\n--optimizer=adam\n"}},
      {"model", RunModel, models},
      {"csv",
       RunCsv,
       {"Title\na;\"b\nc\";y\n1,5;-2.000;x\n2 %;3;y\n\n7;8;x\n", "1.5,2,3\r\n4,5,6\r\n7,8,9\r\n"}},
      {"recordio", RunRecordIo, {Records()}},
      {"record_index", RunRecordIndex, {"0\t0\r\n\n7 0\n"}},
      {"image",
       RunImage,
       {FromHex(kPngHex), FromHex(kJpegHex), FromHex(kBmpHex), FromHex(kWebpHex)}},
      {"idx",
       [](std::string_view bytes) { return ReadLastSample(ParseIdx(Copy(bytes))); },
       {"\0\0\x0B\2\0\0\0\1\0\0\0\2wxyz"s, FromHex(kGzippedIdxHex)}},
      {"npy",
       [](std::string_view bytes) { return ReadLastSample(ParseNpy(Copy(bytes))); },
       {NpyHeader({2, 1, 2}) + std::string(16, 'x')}},
      {"npz",
       [](std::string_view bytes) { return ParseNpz(Copy(bytes), {{"data"}, {"h0", true}}).ok(); },
       {FromHex(kNpzHex)}},
      {"safetensors",
       [](std::string_view bytes) { return ReadTensors(ParseSafetensors(Copy(bytes))); },
       {SafetensorsSeed()}},
      {"manifest",
       RunManifest,
       {"step: 3 course { epoch: 1 } job { num_shards: 1 lr: 0.5 } files { name: 'a' bytes: 9 "
        "}\n"}},
      {"description",
       RunDescription,
       {"format: 1\nflags { given: 'resize' resize: 8 } fields { name: 'label' classes: 'a' }\n"}},
      {"class_list",
       [](std::string_view bytes) {
         return ReadClassList(WriteTemporary("fuzz.classes", bytes), 8).ok();
       },
       {ClassListText({"a", "b\n\"c"}, 8)}},
      {"mxnet_params",
       [](std::string_view bytes) { return ReadTensors(ParseMxnetParams(Copy(bytes))); },
       {std::string(BytesOf(params))}},
  };
}

}  // namespace lockstep
