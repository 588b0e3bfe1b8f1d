//! The name of a handler that leaves marks in the cluster.

use crate::{ControllerMeta, Object};

/// A remove or generating handler's name, which is stored in finalizers and on children. Any string converts to it.
///
/// A renamed handler lists its former names, and takes over what they left:
///
/// ```
/// # use remuda_generic::HandlerName;
/// let name = HandlerName::new("dns").formerly("dns-records");
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct HandlerName {
    pub(crate) current: String,
    pub(crate) former: Vec<String>,
}

impl HandlerName {
    /// A name with no past.
    pub fn new(name: impl Into<String>) -> Self {
        Self { current: name.into(), former: Vec::new() }
    }

    /// Adds a name that the handler had. No handler that still runs may have it.
    #[must_use]
    pub fn formerly(mut self, name: impl Into<String>) -> Self {
        self.former.push(name.into());
        self
    }

    /// The names as `controller` stores them.
    pub(crate) fn stored_by<K: Object>(self, controller: &(impl ControllerMeta<K> + ?Sized)) -> Self {
        let former = self.former.iter().map(|name| controller.stored_name(name)).collect();
        Self { current: controller.stored_name(&self.current), former }
    }

    /// The name, and then the former ones.
    pub(crate) fn all(&self) -> impl Iterator<Item = &str> {
        std::iter::once(&self.current).chain(&self.former).map(String::as_str)
    }
}

impl From<String> for HandlerName {
    fn from(name: String) -> Self {
        Self::new(name)
    }
}

impl<T: AsRef<str> + ?Sized> From<&T> for HandlerName {
    fn from(name: &T) -> Self {
        Self::new(name.as_ref())
    }
}
