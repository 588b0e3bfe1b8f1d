//! Kubernetes API requests with deadlines, safe retries and errors that hold no secrets.
