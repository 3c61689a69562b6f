#pragma once

#include <string>

#include "data/array.h"
#include "data/dataset.h"

namespace lockstep {

// For formats with one array a file: reads `request.path` as `data`, and each other array that the
// model wants from a file beside it. For `label` these are tried, among others:
//   train-images-idx3-ubyte.gz  ->  train-labels-idx1-ubyte.gz
//   x_train.npy -> y_train.npy      train_data.npy, train.npy -> train_label.npy
absl::StatusOr<Arrays> ReadWithCompanions(const DataRequest& request,
                                          absl::StatusOr<Array> (*parse)(const Bytes& file));

}  // namespace lockstep
