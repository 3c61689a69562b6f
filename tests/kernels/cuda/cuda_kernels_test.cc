// Every layer through the CUDA back end, and its choice between cuDNN and its own kernels.

#include "kernels/cuda/cudnn_conv.h"
#include "nn/model_file.h"
#include "tests/kernels/cuda/doubles/machine.h"
#include "tests/kernels/cuda/on_doubles.h"
#include "tools/selftest/cases.h"
#include "tools/selftest/trial.h"

namespace lockstep::cuda {
namespace {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::Each;
using ::testing::EndsWith;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;

Trial TrialOf(std::string_view name, int64_t batch = 5) {
  const std::vector<LayerCase> cases = LayerCases();
  return Must(Trial::Of(std::ranges::find(cases, name, &LayerCase::name)->model, batch));
}

class Layers : public OnDoubles, public ::testing::WithParamInterface<LayerCase> {
 protected:
  void Check(const GpuOptions& options = {}, bool is_bfloat16 = false) {
    const std::unique_ptr<Device> device = Open(options);
    for (const int batch : {2, 19}) {
      Trial trial = Must(Trial::Of(GetParam().model, batch));
      if (options.tf32) is_bfloat16 ? trial.UseBfloat16() : trial.AllowTf32();
      ASSERT_OK(CheckAgainstReference(trial, *device));
    }
  }
};

// A warning would mean that the own kernels have hidden a mistake in a call of cuDNN.
TEST_P(Layers, MatchTheReferenceOnCudnn) {
  Check();
  Check({.tf32 = true});
  Check({.tf32 = true}, /*is_bfloat16=*/true);
  if (GetParam().name == "conv_3d_dilated") {
    EXPECT_THAT(warnings_, AllOf(Not(IsEmpty()), Each(HasSubstr("no deterministic algorithm"))));
  } else {
    EXPECT_THAT(warnings_, IsEmpty());
  }
}

TEST_P(Layers, MatchTheReferenceWhenCudnnRefusesAll) {
  Plant(
      "ConvolutionForward=refuse ConvolutionBackwardData=refuse ConvolutionBackwardFilter=refuse "
      "PoolingForward=refuse BatchNormForward=refuse RNNForward=refuse");
  Check();
  Check({.tf32 = true}, /*is_bfloat16=*/true);
  EXPECT_THAT(warnings_, Each(EndsWith("Lockstep's own kernels run in its place")));
}

INSTANTIATE_TEST_SUITE_P(Cuda, Layers, ::testing::ValuesIn(LayerCases()),
                         [](const auto& test) { return test.param.name; });

TEST_F(OnDoubles, EachFaultOfEachCallEndsInRightNumbersAndAWarning) {
  for (const auto& [call, layer] : {std::pair("ConvolutionForward", "conv_2d"),
                                    {"ConvolutionBackwardData", "conv_groups"},
                                    {"ConvolutionBackwardFilter", "conv_3d"},
                                    {"PoolingForward", "average_pool"},
                                    {"PoolingBackward", "max_pool"},
                                    {"BatchNormForward", "batch_norm"},
                                    {"BatchNormBackward", "batch_norm"},
                                    {"RNNForward", "lstm"},
                                    {"RNNBackwardData", "gru"},
                                    {"RNNBackwardWeights", "lstm_stacked_bidirectional"}}) {
    for (const auto& [fault, words] : {std::pair("refuse", "is refused (cuDNN failed at"),
                                       {"wrong", "gives wrong numbers"},
                                       {"unsteady", "does not give the same bits twice"}}) {
      const std::string planted = absl::StrCat(call, "=", fault);
      SCOPED_TRACE(planted);
      Plant(planted.c_str());
      warnings_.clear();
      ASSERT_OK(CheckAgainstReference(TrialOf(layer), *Open()));
      EXPECT_THAT(warnings_, Contains(AllOf(HasSubstr(words), HasSubstr("own kernels run"))));
    }
  }
}

TEST_F(OnDoubles, AWrongConvolutionInBfloat16IsPassedOver) {
  Trial trial = TrialOf("conv_2d");
  trial.UseBfloat16();
  for (const char* fault : {"ConvolutionForward=wrong", "ConvolutionBackwardData=wrong",
                            "ConvolutionBackwardFilter=wrong"}) {
    Plant(fault);
    warnings_.clear();
    ASSERT_OK(CheckAgainstReference(trial, *Open({.tf32 = true})));
    EXPECT_THAT(warnings_,
                Contains(AllOf(HasSubstr("in bfloat16"), HasSubstr("gives wrong numbers"))))
        << fault;
  }
}

TEST_F(OnDoubles, TheNextCandidateComesBeforeTheOwnKernels) {
  Plant("ConvolutionForward/1=wrong BatchNormBackward/2=refuse");
  ASSERT_OK(CheckAgainstReference(TrialOf("batch_norm"), *Open()));
  EXPECT_THAT(
      warnings_,
      ::testing::ElementsAre(
          ::testing::MatchesRegex(
              "for the output of a convolution of .5, 3, 5, 3. with a window of .1, 1. to 6 "
              "channels, cuDNN's algorithm 1 gives wrong numbers .*; cuDNN's algorithm 0 "
              "runs in its place"),
          EndsWith("cuDNN's plain mode runs in its place")));
}

// The doubles offer these first. A fault in one would get a warning if it were tried.
TEST_F(OnDoubles, WinogradAndTheFftAreNeverTried) {
  Plant(absl::StrCat("ConvolutionForward/", CUDNN_CONVOLUTION_FWD_ALGO_WINOGRAD_NONFUSED,
                     "=refuse ConvolutionBackwardData/", CUDNN_CONVOLUTION_BWD_DATA_ALGO_FFT_TILING,
                     "=refuse ConvolutionBackwardFilter/",
                     CUDNN_CONVOLUTION_BWD_FILTER_ALGO_WINOGRAD_NONFUSED, "=refuse")
            .c_str());
  const Trial trial = TrialOf("conv_groups");
  ASSERT_OK(CheckAgainstReference(trial, *Open()));
  ASSERT_OK(trial.Run(*Open({.fast_math = true}), /*training=*/true));
  EXPECT_THAT(warnings_, IsEmpty());
}

TEST_F(OnDoubles, AWrongGuessAtTheOrderOfGatesCostsOnlySpeed) {
  Plant("RNNWeightParams=wrong");
  ASSERT_OK(CheckAgainstReference(TrialOf("lstm"), *Open()));
  EXPECT_THAT(warnings_, ::testing::ElementsAre(HasSubstr("cuDNN's RNN gives wrong numbers")));
}

TEST_F(OnDoubles, OneWrongValueAmongAMillionIsFound) {
  Plant("ConvolutionForward/1=wrong");
  const Trial trial = Must(Trial::Of(
      "input { name: 'data' shape: [4, 128, 128] } layer { conv { channels: 16 kernel: 1 } } "
      "layer { global_average_pool {} } loss { type: mse }",
      4));
  ASSERT_OK(trial.Run(*Open({.tf32 = true}), /*training=*/false));
  EXPECT_THAT(warnings_, Contains(HasSubstr("gives wrong numbers")));
}

TEST_F(OnDoubles, ALackOfMemoryIsAnErrorAndNeverAnotherChoice) {
  const Trial trial = TrialOf("conv_2d");
  Plant("ConvolutionForward/1=no_memory");
  EXPECT_THAT(trial.Run(*Open(), true).status().message(), HasSubstr("out of memory"));
  EXPECT_THAT(warnings_, IsEmpty());
}

TEST_F(OnDoubles, OwnKernelsThatAreWrongDoNotTakeThePlaceOfCudnn) {
  const std::array devices = {Open(), Open()};
  Plant("Sgemm=wrong");
  const auto says_so = HasSubstr("own kernels or cuBLAS are wrong");
  EXPECT_THAT(TrialOf("conv_2d").Run(*devices[0], true).status().message(), says_so);
  EXPECT_THAT(TrialOf("lstm").Run(*devices[1], true).status().message(), says_so);
  EXPECT_THAT(CudaDevice::Open(0, Noting({.uses_cudnn = false})).status().message(), says_so);
  EXPECT_THAT(warnings_, IsEmpty());
}

TEST_F(OnDoubles, ACrashInCudnnNamesTheOperationAndTheWayAroundIt) {
  Plant("PoolingBackward=crash");
  const Trial trial = TrialOf("max_pool");
  EXPECT_THAT(trial.Run(*Open(), true).status().message(),
              AllOf(HasSubstr("the pooling of [5, 6, 7, 9]"), HasSubstr("LOCKSTEP_CUDNN=off")));
  ASSERT_OK(CheckAgainstReference(trial, *Open({.uses_cudnn = false})));
}

TEST_F(OnDoubles, AFailureOfAWayThatWasChosenIsAnError) {
  const Trial trial = TrialOf("max_pool");
  const std::unique_ptr<Device> device = Open();
  ASSERT_OK(trial.Run(*device, true));
  Plant("PoolingBackward=refuse");
  EXPECT_THAT(trial.Run(*device, true).status().message(), HasSubstr("NOT_SUPPORTED"));
  EXPECT_FALSE(device->HasPassed(device->Record(Stream::kCopy)));
}

TEST_F(OnDoubles, Tf32IsUsedOnlyWhenAskedForAndOnlyFastMathVaries) {
  for (const char* layer : {"conv_2d_wide", "dense", "lstm"}) {
    const Trial trial = TrialOf(layer);
    const std::vector<float> exact = Must(trial.Run(*Open(), true));
    const std::vector<float> rounded = Must(trial.Run(*Open({.tf32 = true}), true));
    EXPECT_FALSE(trial.Compare(exact, rounded).ok()) << layer;
    EXPECT_EQ(Must(trial.Run(*Open({.tf32 = true}, /*gpu=*/1), true, /*repeats=*/2)), rounded);
  }
  // Dilated 3-D has gradients on cuDNN only if they may vary.
  Trial trial = TrialOf("conv_3d_dilated");
  trial.AllowTf32();
  ASSERT_OK(CheckAgainstReference(trial, *Open({.fast_math = true})));
  EXPECT_THAT(warnings_, IsEmpty());
}

TEST_F(OnDoubles, ABatchTooLargeForCudnnsBatchNormTakesTheOwnKernels) {
  Trial trial = Must(Trial::Of(
      "input { name: 'data' shape: [2] } layer { batch_norm {} } loss { type: mse }", 70000));
  ASSERT_OK(CheckAgainstReference(trial, *Open()));
  EXPECT_THAT(warnings_, ::testing::ElementsAre(HasSubstr("batches of up to 65535")));
}

TEST(KnownFaults, OfCudnnAreKeptToTheirVersions) {
  EXPECT_THAT((std::array{HasWrongTf32In3d(91001), HasWrongTf32In3d(91002), HasWrongTf32In3d(91501),
                          HasWrongTf32In3d(91600)}),
              ::testing::ElementsAre(false, true, true, false));
}

template <typename Kernel>
int Launches() {
  static const size_t index = OwnKernel(Kernel{}).index();
  return doubles::Machine::Access()->launches[index];
}

TEST_F(OnDoubles, AStepLaunchesFewHelpers) {
  const auto step = [&](const std::string& model) {
    const Trial trial = Must(Trial::Of(model, 4));
    const std::unique_ptr<Device> device = Open();
    ASSERT_OK(trial.Run(*device, true, /*repeats=*/0));
    doubles::Machine::Access()->launches.clear();
    ASSERT_OK(trial.Run(*device, true, /*repeats=*/0));
  };
  step(std::string(*BuiltInModel("lstm")));
  EXPECT_EQ(Launches<CopyPartsKernel>(), 2 * 3);
  step(
      "input { name: 'data' shape: [4, 5, 5] } layer { conv { channels: 8 kernel: 1 } } "
      "layer { batch_norm {} } layer { conv { channels: 8 kernel: 3 } } "
      "layer { global_average_pool {} } loss { type: mse }");
  EXPECT_EQ(Launches<TransposeKernel>(), 1 + 3);  // The input, and the 3 x 3 filter for each pass.
  EXPECT_EQ(Launches<StatisticsKernel>(), 1);
  EXPECT_EQ(Launches<InverseDeviationKernel>() + Launches<ScaleKernel>(), 0);
}

}  // namespace
}  // namespace lockstep::cuda
