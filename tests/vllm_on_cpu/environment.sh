# Source this in bash to run vLLM's CUDA wheel on a CPU.
export PYTHONPATH=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
export VLLM_TARGET_DEVICE=cpu
export VLLM_CPU_OMP_THREADS_BIND=nobind
export TORCH_COMPILE_DISABLE=1
export OMP_NUM_THREADS=2
export VLLM_NO_USAGE_STATS=1
export VLLM_HOST_IP=127.0.0.1
export GLOO_SOCKET_IFNAME=lo
