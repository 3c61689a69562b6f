// Fits y = 3x - 1. Each worker has its own points, and takes its own number of steps.

#include <lockstep/kvstore.h>

#include <iostream>
#include <vector>

int main() try {
  lockstep::KvStore kv;
  std::vector<float> line(2);
  kv.Broadcast("line", line);
  kv.SetOptimizer(lockstep::Optimizer("sgd", 0.3 / kv.num_workers()));
  for (int step = 0; step < 400 + 50 * kv.rank(); ++step) {
    const auto x = static_cast<float>((step + kv.rank()) % 5 - 2) / 2;
    const float error = line[0] * x + line[1] - (3 * x - 1);
    kv.Wait(kv.PushPull("line", std::vector<float>{error * x, error}, line));
  }
  kv.Barrier();
  kv.Wait(kv.Pull("line", line));
  std::cout.precision(3);
  std::cout << "slope " << line[0] << ", intercept " << line[1] << '\n';
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
