//! Tells a preview what applying a parent's children would change.

use remuda_apply::{__private::with_partial_plans, Action, Error, Plan};
use remuda_rest::Key;

use super::parent::{Generator, handler_error};
use crate::{
    Children, HandlerError, Object,
    cache::{PlannedChange, add_planned},
    run,
};

impl Generator {
    pub async fn preview(
        &self,
        parent: &impl Object,
        children: &Children,
        has_teardown: bool,
    ) -> Result<(), HandlerError> {
        let finalizers = &self.finalizers;
        let mut wanted = vec![(&finalizers.teardown, has_teardown), (&finalizers.ordered, has_teardown)];
        match children {
            Children::Exactly(children) => {
                self.learn_cluster(&Key::of(parent)).await?;
                let apply = self.apply_for(parent);
                let apply = if has_teardown { apply.with_ordered_deletion() } else { apply };
                wanted.push((
                    &finalizers.cleanup,
                    apply.needs_finalizer(children).await.map_err(handler_error)?,
                ));
                let planned = with_partial_plans(&apply).dry_run(children).await;
                let changes = planned.as_ref().map_or_else(Error::changes, Plan::changes);
                add_planned(|| changes.iter().cloned().map(PlannedChange::Child));
                let plan = planned.map_err(handler_error)?;
                add_planned(|| {
                    plan.warnings().iter().map(|warning| PlannedChange::Warning(warning.to_string()))
                });
            }
            Children::Unchanged => wanted.retain(|_| has_teardown),
        }
        for (finalizer, held) in
            wanted.into_iter().filter(|(finalizer, held)| !finalizer.is_set(parent, *held))
        {
            run::would_change(
                if held { Action::Create } else { Action::Delete },
                "finalizer",
                &finalizer.current,
            );
        }
        Ok(())
    }
}
