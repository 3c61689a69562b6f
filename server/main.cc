#include "server/driver.h"

int main(int argc, char** argv) {
  return lockstep::NodeMain("server", argc, argv, lockstep::RunServer);
}
