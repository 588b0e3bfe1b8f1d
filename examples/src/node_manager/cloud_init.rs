//! Keeps the file of each CloudInit that selects this node, and reports the node's part of the rollout.

use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Result, bail};
use remuda_core_v1::NodeCache;
use remuda_node_harvesterhci_v1beta1::{
    self as harvester, CloudInit, CloudInitCache, CloudInitController, CloudInitStatus, Rollout,
    generic::CacheError, prelude::*,
};

use super::{Agent, oem::Oem};

struct CloudInits {
    agent: Agent,
    nodes: NodeCache,
    all: CloudInitCache,
    /// Two CloudInits may want one file, so they take turns.
    turn: Mutex<()>,
}

pub fn register(agent: &Agent, controller: &CloudInitController, nodes: NodeCache) -> Result<()> {
    let this =
        Arc::new(CloudInits { agent: agent.clone(), nodes, all: controller.cache(), turn: Mutex::new(()) });
    // Some of these may have lost their finalizer and gone while the agent was down.
    this.with_files(Oem::claims)?.iter().for_each(|(_, owner)| controller.enqueue(owner));

    let (scope, remover, sweeper) = (this.clone(), this.clone(), this.clone());
    controller.on_remove_scoped(
        agent.handler_name(),
        move |cloud_init| scope.in_scope(cloud_init),
        async move |key, _| remover.release(&key),
    )?;
    controller.on_change("sweep", async move |key, cloud_init| match cloud_init {
        Some(_) => Ok(None),
        None => sweeper.release(&key),
    });
    harvester::register_cloud_init_status_handler(
        controller,
        NoCondition,
        "rollout",
        async move |cloud_init, status| this.roll_out(&cloud_init, status),
    );
    Ok(())
}

fn is_paused(cloud_init: &CloudInit) -> bool {
    cloud_init.spec.paused == Some(true)
}

impl CloudInits {
    fn with_files<T>(&self, act: impl FnOnce(&Oem) -> Result<T>) -> Result<T> {
        let _turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        act(&Oem::open(&self.agent.root)?)
    }

    /// `None` if the Node does not exist. The read is tracked, so a change of its labels runs each CloudInit again.
    fn selects_node(&self, cloud_init: &CloudInit) -> Result<Option<bool>, CacheError> {
        let labels = self.nodes.get_metadata(&self.agent.node)?.map(|node| node.labels.unwrap_or_default());
        let wanted = &cloud_init.spec.match_selector;
        Ok(labels.map(|labels| wanted.iter().all(|(key, value)| labels.get(key) == Some(value))))
    }

    /// While the object is paused or the Node cannot be read, the scope stays as it is.
    fn in_scope(&self, cloud_init: &CloudInit) -> bool {
        match self.selects_node(cloud_init) {
            Ok(None) => false,
            Ok(Some(selected)) if !is_paused(cloud_init) => selected,
            _ => self.agent.holds(cloud_init),
        }
    }

    fn release(&self, key: &Key) -> HandlerResult<CloudInit> {
        self.with_files(|files| files.release(key.name(), None))?;
        Ok(None)
    }

    fn roll_out(
        &self,
        cloud_init: &CloudInit,
        mut status: CloudInitStatus,
    ) -> Result<CloudInitStatus, StatusError<CloudInitStatus>> {
        let (name, spec) = (cloud_init.name_any(), &cloud_init.spec);
        let Some(selected) = self.selects_node(cloud_init)? else {
            tracing::warn!(node = self.agent.node, "there is no such Node, so no CloudInit applies");
            status.rollouts.iter_mut().for_each(|rollouts| drop(rollouts.remove(&self.agent.node)));
            return Ok(status);
        };
        let outcome = match (is_paused(cloud_init), selected) {
            (true, _) => Ok(()),
            (false, false) => self.with_files(|files| files.release(&name, None)),
            (false, true) if self.agent.holds(cloud_init) => {
                self.with_files(|files| self.write(files, cloud_init))
            }
            // The Node was relabelled during this run. The next run adds the finalizer, which removes the file.
            (false, true) => return Ok(status),
        };

        let in_sync =
            self.with_files(|files| files.in_sync(&name, &spec.filename, &spec.contents)).ok().flatten();
        let rollout = status.rollouts.get_or_insert_default().entry(self.agent.node.clone()).or_default();
        Rollout::APPLICABLE.set(rollout, selected, None, "");
        Rollout::PRESENT.set(rollout, in_sync.is_some(), None, "");
        match outcome {
            Ok(()) => {
                let differs = if selected { in_sync != Some(true) } else { in_sync.is_some() };
                Rollout::OUT_OF_SYNC.set(rollout, differs, is_paused(cloud_init).then_some("Paused"), "");
                Ok(status)
            }
            Err(error) => {
                Rollout::OUT_OF_SYNC.set(rollout, true, Some("Error"), &format!("{error:#}"));
                Err(HandlerError::from(error).with_status(status))
            }
        }
    }

    /// A file stays with the CloudInit that had it first, for as long as that one wants it.
    fn write(&self, files: &Oem, cloud_init: &CloudInit) -> Result<()> {
        let (name, filename) = (cloud_init.name_any(), &cloud_init.spec.filename);
        if let Some(holder) = files.owner_of(filename)?.filter(|holder| *holder != name)
            && self
                .all
                .get(&holder)?
                .is_some_and(|holder| is_paused(&holder) || holder.spec.filename == *filename)
        {
            bail!("oem/{filename} belongs to the CloudInit {holder}");
        }
        files.keep(&name, filename, &cloud_init.spec.contents)
    }
}
