# Builds the libFuzzer targets with ASan and UBSan, and runs each for FUZZ_SECONDS. `make fuzz` runs this file.
# The inputs that reach new code are kept in build/fuzz for the next run, and so is one that fails.
#
# On Debian it needs clang-22, libclang-rt-22-dev and libomp-22-dev.

CLANG ?= clang++-22
FUZZ_SECONDS ?= 60
OUT := build/fuzz

COMPILE := $(CLANG) -std=c++20 -fopenmp -O1 -gline-tables-only -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all \
  -DHALFBYTE_CUDA=0 -D_GLIBCXX_ASSERTIONS -Iinclude -Isrc
objects = $(patsubst %,$(OUT)/%.o,$(addprefix src/core/,check free_memory runtime tensor) $(1))

.PHONY: all
all: run-layouts run-vocabulary

$(OUT)/layouts: $(call objects,tests/fuzz/layouts \
  $(addprefix src/weights/,awq compressed_tensors fields float_weights gptq matrix nunchaku parsed stored))
$(OUT)/vocabulary: $(call objects,tests/fuzz/vocabulary src/models/world_tokenizer)

run-%: $(OUT)/%
	@mkdir -p $<-corpus
	$< -max_total_time=$(FUZZ_SECONDS) -max_len=512 -len_control=0 -malloc_limit_mb=64 -timeout=10 -verbosity=0 \
	  -print_funcs=0 -print_final_stats=1 -artifact_prefix=$<- $<-corpus

$(OUT)/layouts $(OUT)/vocabulary:
	@$(COMPILE) $^ -o $@

$(OUT)/%.o: %.cpp
	@mkdir -p $(@D)
	@$(COMPILE) -MMD -MP -c $< -o $@

-include $(wildcard $(OUT)/*/*/*.d)
