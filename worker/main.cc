#include "worker/driver.h"

int main(int argc, char** argv) {
  return lockstep::NodeMain("worker", argc, argv, lockstep::RunWorker);
}
