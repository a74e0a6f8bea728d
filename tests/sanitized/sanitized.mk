# Builds the CPU back end with ASan and UBSan, and runs on it the C++ tests and those Python tests that hand it
# files and arrays. `make test-sanitized` runs this file. The first finding ends a test program.
#
# On Debian it needs clang-22, libclang-rt-22-dev, libomp-22-dev, libgtest-dev and, for line numbers, llvm-22.

CLANG ?= clang++-22
PYTHON_TESTS ?= $(patsubst %,tests/python/%.py,test_checkpoint test_configs test_kv_cache_calls test_linear \
  test_packings test_products test_rwkv_ops test_writers \
  $(addprefix models/test_,damage model_loading pth rwkv_loading world_tokenizer) \
  $(addprefix svdq/test_,svdq_calls svdq_files w8a8_checkpoints))
OUT := build/sanitized
.DEFAULT_GOAL := test

include tests/sources.mk
SIMD := $(halfbyte_SIMD) $(halfbyte_bench_SIMD)
LIBRARY := $(halfbyte_HOST) $(halfbyte_bench_HOST) $(foreach isa,$(ISAS),$(SIMD:.cpp=.$(isa).cpp))
TESTS := $(sort $(shell find tests/cpp -name '*.cpp'))
BINDINGS := $(wildcard bindings/*.cpp) python/halfbyte/bench/native/binding.cpp

# Instrumented code is slow to optimize, and slow to run without that. So only the files in which the tests spend
# their time are optimized. They are linked first, since the linker keeps the first copy of an inline function.
BUSY := $(foreach isa,$(ISAS),%.$(isa).cpp) src/device/cpu/% %/panels.cpp %/weights.cpp src/weights/matrix.cpp %/random_weights.cpp \
  $(wildcard src/ops/reference.cpp src/ops/*/reference*.cpp) $(filter-out %_test.cpp tests/cpp/models/%,$(TESTS))
objects = $(patsubst %.cpp,$(OUT)/O1/%.o,$(filter $(BUSY),$(1))) \
  $(patsubst %.cpp,$(OUT)/O0/%.o,$(filter-out $(BUSY),$(1)))

SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=all
O1 := -O1 $(SANITIZE)
O0 := -O0 $(SANITIZE) -fsanitize-address-outline-instrumentation

# Warnings are the business of the usual build.
NANOBIND := $(shell "$(BIN)/python" -c 'import nanobind; print(nanobind.__path__[0])')
PYTHON_HEADERS := $(shell "$(BIN)/python" -c 'import sysconfig; print(sysconfig.get_path("include"))')
COMPILE := $(CLANG) -std=c++20 -fPIC -fopenmp -ffp-contract=off -gline-tables-only -w -MMD -MP \
  -Iinclude -Isrc -Ibindings -Ipython/halfbyte -Itests/cpp -isystem "$(NANOBIND)/include" -isystem "$(PYTHON_HEADERS)" \
  -DHALFBYTE_CUDA=0 -DHALFBYTE_SANITIZED -DHALFBYTE_COMPILER='"Clang"' -DHALFBYTE_VERSION='"sanitized"'

# Some tests ask for more memory than there is. A larger quarantine only costs page faults.
export ASAN_OPTIONS := allocator_may_return_null=1:quarantine_size_mb=32:$(ASAN_OPTIONS)
export UBSAN_OPTIONS := print_stacktrace=1:$(UBSAN_OPTIONS)
export OMP_WAIT_POLICY := passive

SHARDS := 0 1 2 3 4 5 6 7 8 9 10

.PHONY: test programs python
test: python $(addprefix shard-,$(SHARDS))
programs: $(OUT)/_core.so $(OUT)/halfbyte_tests

shard-%: $(OUT)/halfbyte_tests
	@GTEST_TOTAL_SHARDS=$(words $(SHARDS)) GTEST_SHARD_INDEX=$* $< --gtest_brief=1 > $(OUT)/$@.log 2>&1 || \
	  { cat $(OUT)/$@.log; exit 1; }
	@grep PASSED $(OUT)/$@.log

# The interpreter does not free everything at its end, and ASan's own memory would count toward a peak.
# If pytest captured the file descriptors, a report would be lost.
python: $(OUT)/_core.so
	@LD_PRELOAD=$$($(CLANG) -print-file-name=libclang_rt.asan-$$(uname -m).so) \
	  ASAN_OPTIONS=$$ASAN_OPTIONS:detect_leaks=0 HALFBYTE_SANITIZED_CORE="$(CURDIR)/$<" \
	  PYTHONPATH="$(CURDIR)/tests/sanitized" \
	  "$(BIN)/python" -m pytest -q -rfE --capture=sys -k 'not peak_memory' $(PYTHON_TESTS)

$(OUT)/halfbyte_tests: $(call objects,$(LIBRARY) $(TESTS))
	@$(CLANG) $(SANITIZE) -fopenmp $^ -lgtest_main -lgtest -o $@

$(OUT)/_core.so: $(call objects,$(LIBRARY) $(BINDINGS)) $(OUT)/nanobind.o
	@$(CLANG) $(SANITIZE) -fopenmp -shared -shared-libsan $^ -o $@

$(OUT)/nanobind.o: $(OUT)/O0.pch
	@$(COMPILE) -fno-strict-aliasing -isystem "$(NANOBIND)/ext/robin_map/include" \
	  -c "$(NANOBIND)/src/nb_combined.cpp" -o $@

$(OUT)/O1/%.o: %.cpp $(OUT)/O1.pch
	@mkdir -p $(@D)
	@$(COMPILE) $(O1) -include-pch $(OUT)/O1.pch -c $< -o $@

define SIMD_RULE
$(OUT)/O1/%.$(1).o: %.cpp $(OUT)/O1.pch
	@mkdir -p $$(@D)
	@$$(COMPILE) $$(O1) $(call isa_flags,$(1)) -include-pch $(OUT)/O1.pch -c $$< -o $$@
endef
$(foreach isa,$(ISAS),$(eval $(call SIMD_RULE,$(isa))))

$(OUT)/O0/%.o: %.cpp $(OUT)/O0.pch
	@mkdir -p $(@D)
	@$(COMPILE) $(O0) -include-pch $(OUT)/O0.pch -c $< -o $@

# Parsing these would take longer than the rest of most files. Every object depends on them, and so on the flags
# here and on nanobind's version.
HEADERS := algorithm array cmath functional gtest/gtest.h map memory numeric optional span sstream vector

$(OUT)/O0.pch $(OUT)/O1.pch: $(OUT)/%.pch: tests/sanitized/sanitized.mk .venv/ready
	@mkdir -p $(@D)
	@printf '#include <%s>\n' $(HEADERS) > $(OUT)/$*.h
	@$(COMPILE) $($*) -fpch-instantiate-templates -x c++-header $(OUT)/$*.h -o $@

-include $(patsubst %.o,%.d,$(call objects,$(LIBRARY) $(TESTS) $(BINDINGS)))
