"""The stages of scripts/gpu_check.sh. They need the checkout's tests, so the wheel omits them."""
