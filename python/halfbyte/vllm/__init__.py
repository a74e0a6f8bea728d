"""The plugin behind `vllm serve MODEL --quantization halfbyte`. vLLM loads it through an entry point."""

__all__: list[str] = []
