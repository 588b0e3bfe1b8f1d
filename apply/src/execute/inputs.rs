//! Chooses the step for a workload that ConfigMaps or Secrets roll. That happens after they are written, so that one
//! pass rolls the Pods once, for the workload's own changes and theirs together.

use remuda_rest::Key;

use super::Executor;
use crate::{
    Action, Change, FieldChange, Result, child_options,
    kind::{CONFIG_MAP, SECRET},
    observe::ObservedKind,
    plan::{self, Step},
    set::Child,
};

impl Executor<'_> {
    pub(super) async fn step_after_inputs(
        &mut self,
        workload: &Child,
        kinds: &[ObservedKind],
    ) -> Option<Step> {
        let kind = kinds.iter().find(|kind| kind.group_kind() == workload.kind())?;
        let step = self.annotation(workload, kinds).await.and_then(|annotation| {
            workload.inputs.get_or_init(|| annotation);
            let remembered =
                self.memory.children.get(&workload.memory_key).filter(|_| !self.set.is_dry_run());
            plan::step(self.set, workload, kind, remembered.and_then(|known| known.matched))
        });
        step.unwrap_or_else(|error| Some(Step::Fail(error)))
    }

    async fn annotation(&self, workload: &Child, kinds: &[ObservedKind]) -> Result<String> {
        let mut versions = Vec::new();
        for input in &workload.entry.options.inputs {
            let name = input.key.name();
            let kind = if input.is_secret { SECRET } else { CONFIG_MAP };
            let key = Key::new(input.key.namespace().or(workload.id.key.namespace()), name);
            let version = match self.children.iter().find(|child| child.kind() == kind && child.id.key == key) {
                Some(child) if child.stage > workload.stage => {
                    return Err(workload.entry.invalid(format!("{} rolls it, and is in a later stage", child.id)));
                }
                Some(child) => self.version_of(child, input.is_secret, kinds).await?.unwrap_or_default(),
                None => input.version.clone().ok_or_else(|| {
                    workload.entry.invalid(format!(
                        "the Secret {name} cannot roll it, since it is neither in the set nor read from the cluster"
                    ))
                })?,
            };
            versions.push((name, version));
        }
        Ok(child_options::annotation(versions))
    }

    /// The version of a child as it is stored now. `None` if it does not exist, or a dry run cannot tell.
    async fn version_of(
        &self,
        child: &Child,
        is_secret: bool,
        kinds: &[ObservedKind],
    ) -> Result<Option<String>> {
        // A ConfigMap's version is a digest of its entries, so a new label leaves it as it is.
        let is_metadata = |field: &FieldChange| field.path.starts_with("metadata.");
        let keeps_version = |change: &Change| {
            !is_secret && change.action == Action::Update && change.fields.iter().all(is_metadata)
        };
        let mut changes = self
            .outcome
            .done
            .changes
            .iter()
            .filter(|change| !self.set.is_dry_run() || !keeps_version(change));
        let was_written = changes.any(|change| change.object == child.id);
        let kind = kinds.iter().find(|kind| kind.group_kind() == child.kind()).filter(|_| !was_written);
        let known = kind.map(|kind| kind.get(&child.id.key)).transpose()?.flatten();
        let stored = match kind.zip(known) {
            Some((kind, known)) => Some(kind.parse(&*known)?),
            None if was_written && self.set.is_dry_run() => Some(self.set.desired(child, None)?),
            None => self.server.fetch(&child.id).await?,
        };
        Ok(stored.and_then(|stored| child_options::version_of(&stored, is_secret)))
    }
}
