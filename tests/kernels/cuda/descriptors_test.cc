// cuDNN's real descriptor and shape calls, which need no GPU.

#include "kernels/cuda/descriptors.h"

#include "kernels/cuda/backend.h"
#include "kernels/deferred_kernels.h"
#include "kernels/host_device.h"
#include "nn/model_file.h"
#include "tests/support/status.h"
#include "tools/selftest/cases.h"
#include "tools/selftest/trial.h"

namespace lockstep::cuda {
namespace {

using ::testing::HasSubstr;
using Ints = std::vector<int>;

// Sizes and strides.
std::pair<Ints, Ints> Read(const TensorDescriptor& tensor) {
  Ints sizes(8);
  Ints strides(8);
  int rank = 0;
  cudnnDataType_t type{};
  EXPECT_EQ(cudnnGetTensorNdDescriptor(tensor.get(), 8, &type, &rank, sizes.data(), strides.data()),
            CUDNN_STATUS_SUCCESS);
  sizes.resize(rank);
  strides.resize(rank);
  return {sizes, strides};
}

// Computes nothing. It describes to cuDNN whatever the CUDA back end would, and asks for the
// shapes.
class Describer : public HostDevice, private DeferredKernels {
 public:
  Kernels& kernels() override { return *this; }
  bool RedoesNormalizations() const override { return false; }
  bool FoldsNormalizations() const override { return false; }
  absl::Status Synchronize(Event /*event*/) override { return errors_.status(); }

  int described = 0;

 private:
  void Defer(std::function<void(Kernels&)> /*call*/) override {}

  template <typename Ask>
  void ExpectOutput(const TensorDescriptor& y, int64_t channels, int64_t values, Ask ask) {
    ++described;
    ASSERT_OK(errors_.status());
    const auto [sizes, strides] = Read(y);
    Ints theirs(sizes.size());
    errors_.Check(ask(static_cast<int>(theirs.size()), theirs.data()));
    EXPECT_EQ(theirs, sizes);
    EXPECT_EQ(int64_t{sizes[0]} * strides[0], values);
    EXPECT_EQ(strides[1], 1);
    EXPECT_EQ(strides.back(), channels);
  }

  void Conv(const ConvSpec& spec, DevicePtr /*x*/, DevicePtr /*weights*/, DevicePtr /*bias*/,
            DevicePtr /*y*/) override {
    if (spec.is_dense()) return;
    const ConvDescriptors d(spec, MathType(false), errors_);
    ExpectOutput(d.y, spec.out_channels, spec.output_values(), [&](int rank, int* sizes) {
      return cudnnGetConvolutionNdForwardOutputDim(d.conv.get(), d.x.get(), d.filter.get(), rank,
                                                   sizes);
    });
    size_t bytes = 0;
    cudnnMathType_t math{};
    errors_.Check(cudnnGetFilterSizeInBytes(d.filter.get(), &bytes));
    errors_.Check(cudnnGetConvolutionMathType(d.conv.get(), &math));
    EXPECT_EQ(bytes, spec.weight_values() * sizeof(float));
    EXPECT_EQ(math, CUDNN_FMA_MATH);
  }

  void Pool(const PoolSpec& spec, const PoolArrays& /*arrays*/) override {
    const PoolDescriptors d(spec, errors_);
    ExpectOutput(d.y, spec.channels, spec.output_values(), [&](int rank, int* sizes) {
      return cudnnGetPoolingNdForwardOutputDim(d.pool.get(), d.x.get(), rank, sizes);
    });
  }

  void BatchNorm(const Normalization& norm, bool /*training*/, DevicePtr /*y*/) override {
    ++described;
    const BatchNormDescriptors d(norm, errors_);
    ASSERT_OK(errors_.status());
    EXPECT_EQ(Read(d.channels).first, (Ints{1, static_cast<int>(norm.channels), 1, 1}));
  }

  void Sequence(const SequenceSpec& spec, const SequenceArrays& arrays) override {
    if (!RnnDescriptors::Supports(spec)) {
      Kernels::Sequence(spec, arrays);  // NOLINT(bugprone-parent-virtual-call): step by step.
      return;
    }
    ++described;
    const RnnDescriptors d(spec, MathType(false), /*no_dropout=*/nullptr, errors_);
    ASSERT_OK(errors_.status());
    std::array<int, 3> sizes{};
    Ints lengths(spec.batch);
    cudnnDataType_t type{};
    cudnnRNNDataLayout_t layout{};
    float fill = 0;
    errors_.Check(cudnnGetRNNDataDescriptor(d.y.get(), &type, &layout, sizes.data(), &sizes[1],
                                            &sizes[2], static_cast<int>(spec.batch), lengths.data(),
                                            &fill));
    EXPECT_THAT(sizes, ::testing::ElementsAre(spec.steps, spec.batch, spec.from_state.in_channels));
  }

  Errors errors_;
};

int Described(const std::string& model) {
  Describer describer;
  EXPECT_EQ(Must(Trial::Of(model, 2)).Run(describer, /*training=*/true, /*repeats=*/0).status(),
            absl::OkStatus())
      << model;
  return describer.described;
}

TEST(Descriptors, CudnnAcceptsEveryLayerOfEveryBuiltInModelAndAgreesOnItsShape) {
  std::map<std::string, int> counts;
  for (const std::string& name : BuiltInModelNames())
    counts[name] = Described(std::string(*BuiltInModel(name)));
  // Convolutions, poolings, BatchNorms and recurrent layers.
  const std::map<std::string, int> expected = {
      {"lenet", 3 + 3},          {"lstm", 3},
      {"convlstm", 2 + 1},       {"resnet18", 20 + 2 + 20},
      {"resnet50", 53 + 2 + 53}, {"resnet50_v2", 53 + 2 + 51}};
  EXPECT_EQ(counts, expected);
}

TEST(Descriptors, AndEveryOddCase) {
  int described = 0;
  for (const LayerCase& layer : LayerCases()) described += Described(layer.model);
  EXPECT_GT(described, 50);
}

TEST(Descriptors, AFailureIsKeptWithItsPlace) {
  Errors errors;
  const ConvDescriptors impossible({.groups = -1}, MathType(false), errors);
  EXPECT_THAT(errors.status().message(), HasSubstr("cuDNN failed at kernels/cuda/descriptors.cc:"));
  Errors large;
  const PoolDescriptors huge({.batch = 1 << 20, .channels = 1 << 12}, large);
  EXPECT_THAT(large.status().message(), HasSubstr("more --slices"));
}

TEST(Backend, SaysWhatIsMissing) {
  EXPECT_THAT(ExplainDeviceCount(cudaErrorInsufficientDriver, 77).message(),
              HasSubstr("no NVIDIA driver"));
  EXPECT_THAT(ExplainDeviceCount(cudaErrorNoDevice, 77).message(), HasSubstr("no GPU"));
  EXPECT_THAT(ExplainDeviceCount(cudaSuccess, 0).message(), HasSubstr("no GPU"));
  ASSERT_OK(ExplainDeviceCount(cudaSuccess, 1));
}

}  // namespace
}  // namespace lockstep::cuda
