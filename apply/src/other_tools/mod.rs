//! What apply knows about Helm, Argo CD, Flux and other deployment tools, so that it can work with their objects.

pub(crate) mod chart_hooks;
pub(crate) mod keep_marks;
pub(crate) mod managers;
