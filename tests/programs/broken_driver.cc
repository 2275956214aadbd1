// Takes the place of libcuda on a node whose driver was upgraded without a reboot.

extern "C" int cuInit(unsigned /*flags*/) { return 803; }

extern "C" int cuGetErrorString(int /*error*/, const char** text) {
  *text = "system has unsupported display driver / cuda driver combination";
  return 0;
}
