//! Make a set of Kubernetes objects match a desired set.
