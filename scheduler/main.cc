#include "scheduler/driver.h"

int main(int argc, char** argv) {
  return lockstep::NodeMain("scheduler", argc, argv, lockstep::RunScheduler);
}
