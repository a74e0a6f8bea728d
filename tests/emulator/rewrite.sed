# Turns the few constructs of a kernel that no header can define into calls of the emulator.
s|^#include "device/cuda/ptx/.*||
s/\blaunch</::halfbyte::emulator::launch</
s/extern __shared__ (__align__\([0-9]+\) )?(.+) (\w+)\[\];/auto* \3 = reinterpret_cast<\2*>(::halfbyte::emulator::dynamic_shared());/
s/__shared__ ([^[;]+) (\w+)((\[[^;]*\])?);/struct \2_variable { \1 value\3; }; auto\& \2 = ::halfbyte::emulator::static_shared<\2_variable>().value;/
