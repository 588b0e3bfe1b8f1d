//! Kubernetes controllers with shared indexed caches and handler chains.
