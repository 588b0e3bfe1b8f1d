//! [`ObjectSet`]: the desired objects that a caller hands to apply, with their stages and readiness rules.

use std::{fmt, sync::Arc};

use kube::{
    Resource,
    api::DynamicObject,
    core::{GroupVersionKind, TypeMeta},
};
use remuda_rest::{DecodeError, Key};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{
    Error, READY_WHEN_ANNOTATION, ReadyRule, Result,
    child_options::ChildOptions,
    dependency::Dependency,
    json,
    kind::{self, set_type, split_api_version},
    other_tools::chart_hooks::{ChartHook, Phase},
    readiness::ReadyWhen,
};

/// The objects that a set should have, of any kinds, typed or dynamic.
///
/// Of two objects with the same group, kind, namespace and name, the later wins. An object that cannot be
/// added, such as one with no name, makes the pass fail before any request. `Debug` shows only names.
#[derive(Clone, Default)]
pub struct ObjectSet {
    entries: Vec<Entry>,
    /// How many times `then` has been called.
    part: u32,
    /// The first object that could not be added, and why.
    error: Option<(String, String)>,
}

/// One desired object. It is kept as JSON text, which is cheap to produce and to fingerprint.
#[derive(Clone)]
pub(crate) struct Entry {
    pub gvk: GroupVersionKind,
    pub key: Key,
    pub json: Arc<[u8]>,
    /// Whether a create leaves out null fields, as kubectl does for a manifest. The server would store some as zeros.
    pub creates_without_nulls: bool,
    /// How many times `then` was called before the object was added.
    pub part: u32,
    /// When the object is written within its part. Only a chart's hook has another phase than `Main`.
    pub phase: Phase,
    /// The objects that its `depends-on` annotation names, if the object was loaded from a manifest.
    pub dependencies: Option<Arc<[Dependency]>>,
    pub rule: Option<Arc<ReadyRule>>,
    pub options: ChildOptions,
}

/// Whether any of the entries may have to wait for another.
pub(crate) fn are_staged(entries: &[Entry]) -> bool {
    let mut installed = entries.iter().filter(|entry| entry.phase.is_installed());
    let first = installed.clone().next().map(Entry::part_and_phase);
    let has_parts = entries.iter().any(|entry| entry.dependencies.is_some() || entry.part != entries[0].part);
    has_parts || installed.any(|entry| Some(entry.part_and_phase()) != first)
}

impl ObjectSet {
    /// An empty set. Applying it prunes every member.
    #[doc(alias = "NewObjectSet")]
    pub fn new() -> Self {
        Self::default()
    }

    /// The set with `object` added.
    #[must_use]
    pub fn with<K: Resource<DynamicType: 'static> + Serialize>(mut self, object: &K) -> Self {
        self.add(object);
        self
    }

    /// Adds a typed object, or a [`DynamicObject`] that has its `apiVersion` and `kind`.
    pub fn add<K: Resource<DynamicType: 'static> + Serialize>(&mut self, object: &K) -> &mut Self {
        self.push(Entry::of(object));
        self
    }

    /// The set with `object` added, which is ready when `rule` says so.
    #[must_use]
    pub fn with_ready_rule<K: Resource<DynamicType: 'static> + Serialize>(
        mut self,
        object: &K,
        rule: ReadyRule,
    ) -> Self {
        self.push(Entry::of(object).map(|entry| Entry { rule: Some(Arc::new(rule)), ..entry }));
        self
    }

    /// Adds the entry to the current stage, or else keeps the error if it is the first.
    pub(crate) fn push(&mut self, entry: Result<Entry, (String, String)>) {
        match entry {
            Ok(entry) => self.entries.push(Entry { part: self.part, ..entry }),
            Err(error) => self.error = self.error.take().or(Some(error)),
        }
    }

    /// Changes the entry that was added last, or else keeps the error if it is the first. `method` names the caller.
    pub(crate) fn edit_last(
        mut self,
        method: &str,
        edit: impl FnOnce(&mut Entry) -> Result<(), String>,
    ) -> Self {
        let error = match self.entries.last_mut() {
            Some(last) => {
                edit(last).err().map(|problem| (format!("{} {}", last.gvk.kind, last.key), problem))
            }
            None => Some(("the set".to_owned(), format!("{method} must follow the object that it is for"))),
        };
        self.error = self.error.take().or(error);
        self
    }

    /// Begins a new stage. Objects that are added from here on are written only while all earlier ones are
    /// [ready](crate::Readiness). Until then they are neither written nor pruned.
    ///
    /// ```
    /// # use k8s_openapi::api::{apps::v1::{Deployment, StatefulSet}, batch::v1::Job};
    /// # fn children(database: StatefulSet, migration: Job, web: Deployment) -> remuda_apply::ObjectSet {
    /// remuda_apply::ObjectSet::new().with(&database).then().with(&migration).then().with(&web)
    /// # }
    /// ```
    #[must_use]
    pub fn then(mut self) -> Self {
        self.part = self.part.saturating_add(1);
        self
    }

    /// Whether any object waits for another, by [`then`](Self::then), by a manifest's
    /// [annotation](crate::DEPENDS_ON_ANNOTATION), or as a chart's hook.
    pub fn has_stages(&self) -> bool {
        are_staged(&self.entries)
    }

    /// Adds the objects of `other`. Its first stage joins this set's current stage, and its other stages follow.
    pub fn append(&mut self, other: Self) -> &mut Self {
        let first = self.part;
        let moved = |entry: Entry| Entry { part: first.saturating_add(entry.part), ..entry };
        self.entries.extend(other.entries.into_iter().map(moved));
        self.part = first.saturating_add(other.part);
        self.error = self.error.take().or(other.error);
        self
    }

    /// The number of objects added.
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Whether nothing was added.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty() && self.error.is_none()
    }

    /// The kind and key of each object, in the order of adding.
    pub fn keys(&self) -> impl Iterator<Item = (&GroupVersionKind, &Key)> {
        self.entries.iter().map(|entry| (&entry.gvk, &entry.key))
    }

    /// Copies of the objects, in the order of adding.
    #[doc(alias = "All")]
    pub fn objects(&self) -> Result<Vec<DynamicObject>> {
        self.entries()?.iter().map(|entry| dynamic(&entry.parse()?, &entry.gvk)).collect()
    }

    /// Copies of the objects of kind `K`, in the order of adding.
    pub fn objects_of<K: Resource<DynamicType = ()> + DeserializeOwned>(&self) -> Result<Vec<K>> {
        self.entries()?.iter().filter(|entry| entry.is_a::<K>()).map(Entry::decode).collect()
    }

    /// A copy of the `K` with this name that was added last, whatever its namespace.
    pub fn get<K: Resource<DynamicType = ()> + DeserializeOwned>(&self, name: &str) -> Result<Option<K>> {
        let found = self.entries()?.iter().rfind(|entry| entry.is_a::<K>() && entry.key.name() == name);
        found.map(Entry::decode).transpose()
    }

    pub(crate) fn entries_mut(&mut self) -> Result<&mut [Entry]> {
        self.entries()?;
        Ok(&mut self.entries)
    }

    pub(crate) fn entries(&self) -> Result<&[Entry]> {
        match &self.error {
            Some((object, problem)) => Err(Error::invalid(object, problem)),
            None => Ok(&self.entries),
        }
    }
}

impl<'a, K: Resource<DynamicType: 'static> + Serialize> Extend<&'a K> for ObjectSet {
    fn extend<I: IntoIterator<Item = &'a K>>(&mut self, objects: I) {
        for object in objects {
            self.add(object);
        }
    }
}

impl<'a, K: Resource<DynamicType: 'static> + Serialize> FromIterator<&'a K> for ObjectSet {
    fn from_iter<I: IntoIterator<Item = &'a K>>(objects: I) -> Self {
        let mut set = Self::new();
        set.extend(objects);
        set
    }
}

impl fmt::Debug for ObjectSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.keys().map(|(gvk, key)| format!("{} {key}", gvk.kind))).finish()
    }
}

impl Entry {
    /// The error is a description of the object, and what is wrong with it.
    pub fn of<K: Resource<DynamicType: 'static> + Serialize>(object: &K) -> Result<Self, (String, String)> {
        let key = Key::of(object);
        let error = |problem: &str| (format!("object {:?}", key.as_str()), problem.to_owned());
        let json = json::to_bytes(object).map_err(|_| error("it cannot be written as JSON"))?;
        let gvk = kind::of_type::<K>().unwrap_or_else(|| {
            let types: TypeMeta = serde_json::from_slice(&json).unwrap_or_default();
            let (group, version) = split_api_version(&types.api_version);
            GroupVersionKind::gvk(group, version, &types.kind)
        });
        if gvk.version.is_empty() || gvk.kind.is_empty() {
            return Err(error("it needs an apiVersion and a kind"));
        }
        if key.name().is_empty() {
            let problem = "it has no metadata.name, by which the next pass would find it";
            return Err((format!("a {}", gvk.kind), problem.to_owned()));
        }
        let annotations = object.meta().annotations.as_ref();
        if let Some(text) = annotations.and_then(|all| all.get(READY_WHEN_ANNOTATION)) {
            ReadyWhen::parse(text).map_err(|problem| (format!("{} {key}", gvk.kind), problem))?;
        }
        Ok(Self {
            gvk,
            key,
            json: json.into(),
            creates_without_nulls: false,
            part: 0,
            phase: ChartHook::find(|key| Some(annotations?.get(key)?.as_str()))
                .map_or(Phase::Main, |hook| hook.phase()),
            dependencies: None,
            rule: None,
            options: ChildOptions::default(),
        })
    }

    /// Sorts entries by stage, before `depends-on` is considered: by `ObjectSet::then` call, and then by hook phase.
    pub fn part_and_phase(&self) -> (u32, Phase) {
        (self.part, self.phase)
    }

    pub fn invalid(&self, problem: impl ToString) -> Error {
        Error::invalid(format_args!("{} {}", self.gvk.kind, self.key), problem)
    }

    fn is_a<K: Resource<DynamicType = ()>>(&self) -> bool {
        let GroupVersionKind { group, version, kind } = &self.gvk;
        *group == K::group(&()) && *version == K::version(&()) && *kind == K::kind(&())
    }

    fn decode<K: DeserializeOwned>(&self) -> Result<K> {
        remuda_rest::decode_object(&self.json).map_err(|error| self.invalid(error))
    }

    pub fn parse(&self) -> Result<Value> {
        let mut object: Value = remuda_rest::decode(&self.json).map_err(|error| self.invalid(error))?;
        let api_version = object["apiVersion"].as_str().map(split_api_version);
        if object["kind"] != self.gvk.kind || api_version != Some((&self.gvk.group, &self.gvk.version)) {
            set_type(&mut object, &self.gvk);
        }
        Ok(object)
    }
}

/// Converts `object` for a user's code. Items of lists come without their kind, so the kind is filled in.
pub(crate) fn dynamic(object: &Value, gvk: &GroupVersionKind) -> Result<DynamicObject> {
    let mut typed = object.clone();
    set_type(&mut typed, gvk);
    serde_json::from_value(typed).map_err(|error| {
        let name = json::meta(object, "name");
        Error::invalid(format_args!("{} {name}", gvk.kind), DecodeError::new("metadata", &error))
    })
}
