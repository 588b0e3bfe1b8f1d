//! Read and set Kubernetes status conditions of any shape.
