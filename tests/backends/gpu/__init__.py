"""Tests of the GPU back end. NUVEC_GPU_TESTS=all takes the op table at every dtype, which takes far longer."""
