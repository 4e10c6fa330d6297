#include "check.h"

// Runs the tests whose names hold the argument, or all.
int main(int argc, char** argv) { return jaxcoll::testing::RunTests(argc > 1 ? argv[1] : ""); }
