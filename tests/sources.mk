# For the builds that use another compiler: the source lists of the CMake files, such as halfbyte_HOST, and ISAS.
isa_flags = -DHALFBYTE_ISA=$(1) '-DHALFBYTE_ISA_HEADER="device/cpu/isa/$(1).h"'

include $(OUT)/lists/sources.mk

$(OUT)/lists/sources.mk: $(shell find CMakeLists.txt src python -name CMakeLists.txt)
	@.venv/bin/cmake -S . -B $(@D) -DHALFBYTE_CUDA=OFF -DHALFBYTE_TESTS=ON > /dev/null
