//! Reads the objects of an [`ObjectSet`] back as their types.

use kube::Resource;
use serde::de::DeserializeOwned;

use crate::{Error, ObjectSet, Result, object_set::Entry};

impl ObjectSet {
    /// Copies of the objects of kind `K`, in the order of adding.
    pub fn objects_of<K: Resource<DynamicType = ()> + DeserializeOwned>(&self) -> Result<Vec<K>> {
        self.entries()?.iter().filter(|entry| is_a::<K>(entry)).map(decode).collect()
    }

    /// A copy of the `K` with this name that was added last, whatever its namespace.
    pub fn get<K: Resource<DynamicType = ()> + DeserializeOwned>(&self, name: &str) -> Result<Option<K>> {
        let found = self.entries()?.iter().rfind(|entry| is_a::<K>(entry) && entry.key.name() == name);
        found.map(decode).transpose()
    }
}

fn is_a<K: Resource<DynamicType = ()>>(Entry { gvk, .. }: &Entry) -> bool {
    gvk.group == K::group(&()) && gvk.version == K::version(&()) && gvk.kind == K::kind(&())
}

fn decode<K: DeserializeOwned>(entry: &Entry) -> Result<K> {
    remuda_rest::decode_object(&entry.json)
        .map_err(|error| Error::invalid(format_args!("{} {}", entry.gvk.kind, entry.key), error))
}
