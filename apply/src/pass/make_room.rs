//! Deletes early the members that are due to go, if they hold what a valid child needs.

use std::collections::BTreeSet;

use kube::api::ListParams;
use remuda_rest::Error as RequestError;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::{
    Pass,
    child::Child,
    compare::with_record,
    requests::parse,
    submit::{Body, PATIENCE, POLL},
    survey::Found,
};
use crate::{
    Action, Error, ObjectId, Result, json,
    kind::{Kinded, SERVICE},
    room,
};

/// Paces the attempts at a write for which room was just made. The cluster counts quota a moment after a delete.
pub(super) struct Freeing(Instant);

impl Freeing {
    pub fn from_now() -> Self {
        Self(Instant::now() + PATIENCE)
    }

    /// Waits a little and returns `None` if `result` may yet improve.
    pub async fn settle<T>(&self, child: &Child, result: Result<T>) -> Option<Result<T>> {
        match result {
            Err(Error::Request(error)) if room::is_lacking(&error) && Instant::now() < self.0 => {
                sleep(POLL).await;
                None
            }
            Err(Error::Request(error)) if room::is_lacking(&error) => {
                tracing::debug!(%error, "what a delete should have freed is still taken");
                let awaited = "the cluster to free what a deleted object held";
                Some(Err(Error::Pending { object: child.id.clone(), awaited }))
            }
            other => Some(other),
        }
    }
}

impl Pass<'_> {
    /// Files the outcome of a child. One that lacks only room is kept for [`Pass::make_room`].
    pub(super) fn file(&mut self, child: &Child, result: Result<()>) {
        match result {
            Err(Error::Request(refusal)) if room::is_lacking(&refusal) => {
                self.blocked.push((child.slot, refusal))
            }
            other => self.failures.extend(other.err()),
        }
    }

    /// Like pruning, this deletes nothing unless every child can then be written.
    pub(super) async fn make_room(&mut self, children: &[Child], kinds: &[Found]) -> Result<()> {
        let blocked = std::mem::take(&mut self.blocked);
        let mut leaving = Vec::new();
        for (kind, id, object) in self.surplus(children, kinds) {
            let live = parse(&kind.resource, &**object)?;
            if self.may_delete(&id, &live, false) {
                leaving.push((id, live));
            }
        }

        let mut steps = Vec::new();
        let mut claimed = BTreeSet::new();
        for (slot, refusal) in blocked {
            let Some(child) = children.iter().find(|child| child.slot == slot) else { continue };
            let going = match self.failures.is_empty() {
                true => self.in_the_way(child, &leaving, &claimed).await,
                false => Err(refusal.clone().into()),
            };
            match going {
                Ok(going) => {
                    claimed.extend(going.iter().copied());
                    steps.push((child, refusal, going));
                }
                Err(error) => self.failures.push(error),
            }
        }
        if !self.failures.is_empty() {
            self.failures.extend(steps.into_iter().map(|(_, refusal, _)| refusal.into()));
            return Ok(());
        }

        for (child, refusal, going) in steps {
            // Each is deleted once, though it may stand in the way of several.
            for at in going.iter().filter(|at| claimed.remove(at)) {
                let (id, live) = &leaving[*at];
                self.remove(id, live.clone(), false).await?;
            }
            self.write_again(child, refusal, !going.is_empty()).await?;
        }
        Ok(())
    }

    /// The positions in `leaving` of those that must go before `child` can be written. Those not yet `claimed` go first.
    async fn in_the_way(
        &self,
        child: &Child,
        leaving: &[(ObjectId, Value)],
        claimed: &BTreeSet<usize>,
    ) -> Result<Vec<usize>> {
        let live = self.fetch(&child.id).await?;
        let desired = self.desired(child, live.as_ref())?;
        let mut rivals: Vec<_> =
            (0..leaving.len()).filter(|at| leaving[*at].0.resource.group_kind() == child.kind()).collect();
        rivals.sort_by_key(|at| claimed.contains(at));
        // What the child's own object holds is not in its way.
        let own = usize::from(live.is_some());
        let holders: Vec<_> = live.iter().chain(rivals.iter().map(|at| &leaving[*at].1)).collect();
        let going = self.trial(child, &desired, &holders).await?;
        Ok(going.into_iter().filter_map(|at| Some(rivals[at.checked_sub(own)?])).collect())
    }

    /// With no `room_made`, another child of this pass has given up what was lacking.
    async fn write_again(&mut self, child: &Child, refusal: RequestError, room_made: bool) -> Result<()> {
        let freeing = Freeing::from_now();
        loop {
            let live = self.fetch(&child.id).await?;
            if self.dry_run && !room_made {
                return Err(refusal.into());
            } else if self.dry_run {
                self.note(
                    if live.is_some() { Action::Update } else { Action::Create },
                    &child.id,
                    Vec::new(),
                );
                return Ok(());
            }
            let result = self.write(child, live, None).await;
            if !room_made {
                return result;
            }
            if let Some(result) = freeing.settle(child, result).await {
                return result;
            }
        }
    }

    /// Checks that `desired` could be created once some of `holders` are gone, and tells which. The first ones are preferred.
    pub(super) async fn trial(
        &self,
        child: &Child,
        desired: &Value,
        holders: &[&Value],
    ) -> Result<BTreeSet<usize>> {
        let resource = &child.id.resource;
        self.refuse_taken_addresses(child, desired, holders).await?;
        let mut object = desired.clone();
        let mut going = room::yield_claims(resource, &mut object, holders);
        let namespace = child.id.key.namespace().unwrap_or_default();
        match self.submit(child, Body::Create(&with_record(child, &mut object)), true).await {
            // The name is checked last, so a refusal for it means that all else is in order.
            Err(Error::Request(refusal))
                if refusal.is_already_exists()
                    || room::free_quota(resource, namespace, &refusal, holders, &mut going) => {}
            other => drop(other?),
        }
        Ok(going)
    }

    /// A dry run does not look whether a Service's address is free.
    async fn refuse_taken_addresses(&self, child: &Child, desired: &Value, holders: &[&Value]) -> Result<()> {
        let wanted = room::addresses(&desired["spec"]).into_iter().filter(|_| child.kind() == SERVICE);
        for address in wanted {
            if holders.iter().any(|holder| room::addresses(&holder["spec"]).contains(&address)) {
                continue;
            }
            let params = ListParams::default().fields(&format!("spec.clusterIP={address}"));
            let (rest, resource) = (self.apply.rest(), &child.id.resource);
            let found = match rest.list(resource, None, &params).await {
                Err(error) if error.is_forbidden() => {
                    rest.list(resource, child.id.key.namespace(), &params).await
                }
                other => other,
            };
            let found: Value = found?.decode().unwrap_or_default();
            if let Some(holder) = found["items"].get(0) {
                let holder = format!("{}/{}", json::meta(holder, "namespace"), json::meta(holder, "name"));
                return Err(Error::invalid(
                    &child.id,
                    format_args!("Service {holder} has its address {address}"),
                ));
            }
        }
        Ok(())
    }
}
