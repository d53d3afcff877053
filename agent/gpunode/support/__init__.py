"""What an operator collects for a support case: `gpunode who` and the support bundle."""
