// The flags that describe a job. Each fills the field of proto::Job that has its name.

#include <gflags/gflags.h>

DEFINE_string(model, "lenet", "A built-in model or a model file.");
DEFINE_int32(num_classes, 0, "The number of classes. 0 means the model's own.");
DEFINE_string(init_from, "", "The starting weights: a safetensors file, or MXNet's .params.");
DEFINE_string(freeze, "",
              "Tensors that keep their starting values, by the beginnings of their names: "
              "conv1,bn1,layer1.");
DEFINE_double(dropout, 0, "The model's dropout rate, in place of its own.");
DEFINE_string(network, "", "MXNet's way to name a model: resnet with --num_layers=50, or lenet.");
DEFINE_int32(num_layers, 0, "See --network.");
DEFINE_int32(top_k, 0, "Also report how often the label is among the first k classes.");
DEFINE_string(dtype, "float32",
              "float32; tf32: GPUs multiply on their tensor cores, with 10 bits of mantissa; or "
              "bfloat16: convolutions and "
              "large dense layers have 16-bit activations. Each gives the same bits every time.");

DEFINE_string(data_train, "",
              "The training data; {rank} in the path gives each worker a shard of its own. "
              "Without it, a sample of Fashion-MNIST is used.");
DEFINE_string(data_val, "", "The validation data, evaluated after each epoch.");
DEFINE_double(val_split, 0,
              "The share of the training data to hold out for validation; of a series, its end.");
DEFINE_bool(standardize, false,
            "Scale features, and a regression's label, by the training data's mean and deviation. "
            "Metrics and predictions keep the file's units.");
DEFINE_int64(num_examples, 0,
             "The samples that you expect. They are always counted; a difference gets a warning.");
DEFINE_bool(shuffle, true, "Shuffle the samples for each epoch.");
DEFINE_string(uneven, "balance",
              "For shards of different sizes. balance: every sample once. drop: the shortest shard "
              "sets the steps. wrap: the longest does.");
DEFINE_int32(data_nthreads, 0,
             "Threads that read ahead for each device. 0 means the cores that computing leaves "
             "free, and at least 1.");
DEFINE_bool(benchmark, false, "Train on --num_examples random samples, in place of files.");
DEFINE_string(label_train, "", "The labels of an IDX or .npy file, if they lack the usual name.");
DEFINE_string(
    label_val, "",
    "The labels of --data_val, if it is an IDX or .npy file and they lack the usual name.");
DEFINE_string(data_train_idx, "", "The .idx of a .rec file. It may list only some of the records.");
DEFINE_string(data_val_idx, "", "The .idx of --data_val, if that is a .rec file.");
DEFINE_bool(skip_damaged, false,
            "Decode every image at start-up, and leave out and count the damaged ones.");

DEFINE_string(image_shape, "",
              "C,H,W that images are resized and cropped to. Default: the model's.");
DEFINE_int32(resize, 0,
             "Scale an image's shorter side to this before cropping. By default it just covers "
             "--image_shape, or 8/7 of that for --random_crop without --pad_size.");
DEFINE_string(rgb_mean, "",
              "Subtracted from pixels of 0 to 255. With neither this nor --rgb_std, pixels are "
              "scaled to 0..1.");
DEFINE_string(rgb_std, "", "What pixels are then divided by.");
DEFINE_int32(pad_size, 0, "Black pixels around a training image, for --random_crop to reach into.");
DEFINE_bool(random_crop, false, "Crop training images anywhere, not at the centre.");
DEFINE_bool(random_mirror, false, "Flip half of the training images left to right.");
DEFINE_bool(random_resized_crop, false,
            "Crop 8% to 100% of the area at an aspect ratio of 3/4 to 4/3, and resize that.");
DEFINE_double(min_random_scale, 1, "The least that a training image is scaled by.");
DEFINE_double(max_random_scale, 1, "The most that a training image is scaled by.");
DEFINE_double(max_random_aspect_ratio, 0,
              "Multiply width over height by 1 plus or minus up to this.");
DEFINE_double(max_random_rotate_angle, 0, "Rotate by up to this many degrees either way.");
DEFINE_double(max_random_shear_ratio, 0, "Shear by up to this either way.");
DEFINE_double(max_random_h, 0, "Shift the hue by up to this, where 180 is the full circle.");
DEFINE_double(max_random_s, 0, "Shift the saturation by up to this, out of 255.");
DEFINE_double(max_random_l, 0, "Shift the lightness by up to this, out of 255.");

DEFINE_string(label_column, "",
              "A CSV's label: a name, or a number from 0. Default: the one called label, or else "
              "the last.");
DEFINE_string(classes, "",
              "The classes of a CSV's label in their order, such as 1,2,3+. Default: its words, "
              "sorted.");
DEFINE_string(feature_columns, "",
              "A CSV's inputs, with commas between them. Default: all numeric ones.");
DEFINE_int32(window, 0,
             "Read a CSV as a series, and make a sample of every run of this many rows.");
DEFINE_string(window_label, "each",
              "each: every row's label is the next row's value. last: only the last row has one.");
DEFINE_string(csv_separator, "",
              "The character between a CSV's cells, or tab, where the file leaves doubt.");
DEFINE_string(csv_decimal, "",
              "A CSV's decimal mark, point or comma, where the file leaves doubt.");

DEFINE_int32(batch_size, 64, "Samples a step for each worker.");
DEFINE_int32(global_batch_size, 0, "Samples a step for the whole job, in place of --batch_size.");
DEFINE_int32(slices, 0,
             "The parts that a step's batch is cut into. The weights depend on this and not on the "
             "number of workers. 0 means one for each device of each worker.");
DEFINE_int32(num_epochs, 5, "Passes over the training data.");
DEFINE_string(keep_best, "",
              "A figure such as val_loss or val_accuracy. The epoch with its best value gives "
              "best.safetensors in --out.");
DEFINE_int32(patience, 0,
             "Stop after this many epochs without a better --keep_best, by default val_loss. 0 "
             "means never.");
DEFINE_uint64(seed, 0, "Decides the initial weights, the shuffling and all other randomness.");

DEFINE_string(optimizer, "sgd", "sgd, nag, adam, adamw or adagrad, with PyTorch's formulas.");
DEFINE_double(lr, 0.001, "The learning rate, for the mean gradient of the global batch.");
DEFINE_double(mom, 0, "Momentum, for sgd and nag.");
DEFINE_double(wd, 0, "Weight decay.");
DEFINE_double(beta1, 0.9, "Adam's decay of the mean gradient.");
DEFINE_double(beta2, 0.999, "Adam's decay of the mean squared gradient.");
DEFINE_double(epsilon, 1e-8,
              "What Adam and Adagrad add to their denominator. Adagrad's default is 1e-10.");
DEFINE_string(lr_schedule, "step",
              "step: follow --lr_step_epochs. cosine: fall to 0 over the job, after the warm-up.");
DEFINE_string(lr_step_epochs, "",
              "Epochs, such as 30,60, that begin with the rate times --lr_factor.");
DEFINE_double(lr_factor, 0.1, "See --lr_step_epochs.");
DEFINE_double(warmup_epochs, 0, "Epochs over which the rate rises linearly to --lr.");
DEFINE_double(clip_gradient, 0, "Limit each value of the gradient to this size. 0 means no limit.");
DEFINE_double(clip_norm, 0, "Limit the whole gradient's L2 norm. 0 means no limit.");

DEFINE_string(device, "auto", "cpu, cuda, or auto: CUDA where it works.");
DEFINE_string(gpus, "",
              "The GPUs that each worker uses, such as 0,1,2,3. Default: a host's GPUs are shared "
              "out among its workers.");
DEFINE_bool(fast_math, false,
            "On GPUs, allow TF32 and algorithms whose results vary from run to run.");
DEFINE_int32(threads, 0, "Compute threads a worker. 0 shares each host's cores among its workers.");
DEFINE_string(kv_store, "dist_sync",
              "dist_sync, dist_async, or one of MXNet's other names for a synchronous store.");
DEFINE_int32(max_staleness, 4,
             "With dist_async: the most updates that a worker's weights may lack.");
DEFINE_string(gc_type, "none", "How gradients are compressed: none, fp16, bf16 or 2bit.");
DEFINE_double(gc_threshold, 0.5, "With 2bit: the size of the values that are sent.");
DEFINE_string(transport, "auto", "auto: shared memory within a host, else TCP. tcp: always TCP.");
DEFINE_bool(encrypt, false, "Encrypt tensors on the network too. Control messages always are.");
DEFINE_double(node_timeout, 30, "Seconds of silence after which a node counts as lost.");
DEFINE_double(start_timeout, 0,
              "Seconds that nodes get to register. 0 means 4 times --node_timeout.");
DEFINE_double(step_timeout, 3600,
              "Seconds without progress after which a worker that is still busy is dropped, or "
              "else the job ends.");
DEFINE_int32(max_restarts, 3,
             "How often the launcher starts each lost node again. A torch.distributed program is "
             "started again only if this is given, and then with all of its ranks.");

DEFINE_string(out, "", "The run's folder. By default a new one under runs/.");
DEFINE_bool(resume, false,
            "Go on from the last checkpoint in --out. Flags that are left out stay as they were. "
            "--resume=auto starts afresh if there is none.");
DEFINE_int64(checkpoint_steps, 0,
             "Steps between checkpoints. 0 means at epochs' ends, and every three minutes.");
DEFINE_bool(trace, false,
            "Write a timeline of all nodes, which Perfetto opens, to trace.json in --out.");
DEFINE_int32(disp_batches, 20, "Steps between two lines of the log.");
