# Cross-compiles the CPU operators and their tests for AArch64, and runs the small ones under qemu-user.
# `make test-neon` runs this file. Only the NEON kernels are optimized, which keeps the build short.
#
# On Debian it needs g++-aarch64-linux-gnu, googletest and qemu-user.

CROSS ?= aarch64-linux-gnu
GTEST ?= /usr/src/googletest/googletest
OUT := build/neon
PROGRAM := $(OUT)/tests.elf

.DEFAULT_GOAL := test

include tests/sources.mk
LIBRARY := $(filter src/core/% src/device/% src/weights/% src/ops/%,$(halfbyte_HOST)) \
  $(filter %/random_weights.cpp %/random_svdq.cpp,$(halfbyte_bench_HOST)) \
  $(foreach isa,portable neon,$(halfbyte_SIMD:.cpp=.$(isa).cpp))
TESTS := $(wildcard tests/cpp/support/*.cpp tests/cpp/device/cpu_test.cpp \
  $(addprefix tests/cpp/ops/,*/*_fixture.cpp */*_check.cpp */*_tolerances.cpp \
  attention/attention_test.cpp gemm/weight_only_test.cpp gemm/w4a4_w8a8_test.cpp norm_test.cpp recurrence_test.cpp \
  rwkv_products_test.cpp vecquant_test.cpp))
OBJECTS := $(patsubst %.cpp,$(OUT)/%.o,$(LIBRARY) $(TESTS)) $(OUT)/gtest-all.o $(OUT)/gtest_main.o

COMPILE := $(CROSS)-g++ -std=c++20 -fopenmp -DHALFBYTE_CUDA=0 -Iinclude -Isrc -Itests/cpp -Ipython/halfbyte \
  -isystem $(GTEST)/include
CHECKED := -Wall -Wextra -Wno-missing-field-initializers -Werror -MMD -MP

FILTER ?= *Small*neon*_float32:*Extreme*neon*:*NanStays*neon*:CpuVectors.Widen*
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
	@$(COMPILE) $(CHECKED) -c $< -o $@

$(OUT)/%.portable.o: %.cpp
	@mkdir -p $(@D)
	@$(COMPILE) $(CHECKED) $(call isa_flags,portable) -c $< -o $@

$(OUT)/%.neon.o: %.cpp
	@mkdir -p $(@D)
	@$(COMPILE) $(CHECKED) $(call isa_flags,neon) -O3 -ffp-contract=off -fno-schedule-insns -c $< -o $@

$(OUT)/%.o: $(GTEST)/src/%.cc
	@mkdir -p $(@D)
	@$(COMPILE) -I$(GTEST) -c $< -o $@

-include $(OBJECTS:.o=.d)
