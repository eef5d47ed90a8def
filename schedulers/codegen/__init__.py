"""From a fusion, a problem and params to Triton source. Only `device_library` imports Triton."""
