"""Exact products with the Hessian, Gauss-Newton and Fisher matrices, and Jacobians."""
