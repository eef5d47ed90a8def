"""From a fusion, a problem and params to Triton source. Only `intrinsics` imports Triton."""
