# Cross-compiles the linear layers and their tests for AArch64, and runs them under qemu-user. They use every
# function of the NEON vector layer. `make test-neon` runs this file.
#
# On Debian it needs g++-aarch64-linux-gnu, googletest and qemu-user.

CROSS ?= aarch64-linux-gnu
GTEST ?= /usr/src/googletest/googletest
OUT := build/neon
PROGRAM := $(OUT)/tests.elf

SOURCES := $(addprefix src/,core/check.cpp core/runtime.cpp core/tensor.cpp layouts/matrix.cpp \
  $(addprefix cpu/,isa/neon.cpp isa/portable.cpp kernels.cpp linear.cpp packed_weights.cpp streaming_read.cpp \
    threads.cpp weight_memory.cpp) \
  ops/cpu_linear.cpp ops/packed_linear.cpp ops/tensor_checks.cpp reference/linear.cpp reference/random_matrix.cpp) \
  $(addprefix tests/cpp/,ops/cpu_test.cpp ops/linear_fixture.cpp ops/linear_products_test.cpp \
    support/backends.cpp support/device_tensor.cpp support/expectations.cpp)
OBJECTS := $(SOURCES:%.cpp=$(OUT)/%.o) $(OUT)/gtest-all.o $(OUT)/gtest_main.o

COMPILE := $(CROSS)-g++ -std=c++20 -fopenmp -DHALFBYTE_CUDA=0 -Iinclude -Isrc -Itests/cpp -isystem $(GTEST)/include
OPTIMIZE := -O0
$(OUT)/src/cpu/isa/neon.o: OPTIMIZE := -O3 -ffp-contract=off -fno-schedule-insns
$(OUT)/src/reference/%.o: OPTIMIZE := -O1

FILTER ?= *Small*neon*float32:*Extreme*neon*:*NanStays*neon*:CpuVectors.Widen*
on = qemu-aarch64 -L /usr/$(CROSS) -cpu $(1) $(PROGRAM)

# A Neoverse N1 has the dot products. A Cortex-A53 lacks them, and must get only the portable kernels.
.PHONY: test
test: $(PROGRAM)
	$(call on,neoverse-n1) --gtest_list_tests | grep neon_int8 > /dev/null
	$(call on,neoverse-n1) --gtest_brief=1 --gtest_filter='$(FILTER)'
	! $(call on,cortex-a53) --gtest_list_tests | grep neon
	$(call on,cortex-a53) --gtest_brief=1 --gtest_filter='*NanStays*portable*'

$(PROGRAM): $(OBJECTS)
	@$(COMPILE) $^ -o $@

$(OUT)/%.o: %.cpp
	@mkdir -p $(@D)
	@$(COMPILE) $(OPTIMIZE) -Wall -Wextra -Wno-missing-field-initializers -Werror -MMD -MP -c $< -o $@

$(OUT)/%.o: $(GTEST)/src/%.cc
	@mkdir -p $(@D)
	@$(COMPILE) -I$(GTEST) -c $< -o $@

-include $(OBJECTS:.o=.d)
