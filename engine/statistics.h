// What a worker measures in its training data. All need a problem that is bound.

#pragma once

#include "engine/problem.h"

namespace lockstep {

// The data's fields with the samples of each class, and with what --standardize needs.
absl::StatusOr<Fields> MeasureFields(const proto::Job& job, const Problem& problem);

// Fails if the job moves images about, but has a label or input for each pixel, which would stay.
absl::Status CheckMapsStay(const proto::Job& job, const Problem& problem);

// A warning for each input that the model declares in vain.
std::vector<std::string> FindUnusedInputs(const Problem& problem);

// A sentence that advises --standardize, if some samples have very large numbers.
std::optional<std::string> FindUnscaled(const proto::Job& job, const Problem& problem);

// For a trained model's new data: names a feature whose numbers lie far from those that it was
// standardized by, as in another unit or with another decimal mark.
std::optional<std::string> FindFarFromTraining(const proto::Job& job, const Problem& problem);

}  // namespace lockstep
