//! Decides the children of a {{ kind }}.

use remuda_core_v1::{ConfigMap, ConfigMapCache, prelude::*};
use remuda_generic::apply::name::safe_concat_name;

use crate::api::{{ kind }};

pub const DEFAULT_TEXT: &str = "Hello";

/// Nothing here says what to watch. Reading a cache makes the parent run again when the answer would change.
pub fn children(parent: &{{ kind }}, config_maps: &ConfigMapCache) -> Result<ObjectSet, HandlerError> {
    let mut data = match &parent.spec.entries_from {
        Some(name) => {
            let source = config_maps.get(&parent.namespace().unwrap_or_default(), name)?;
            let source = source.ok_or_else(|| format!("the ConfigMap {name} does not exist"))?;
            source.data.clone().unwrap_or_default()
        }
        None => Default::default(),
    };
    data.insert("text".into(), parent.spec.text.as_deref().unwrap_or(DEFAULT_TEXT).into());

    let name = safe_concat_name([&parent.name_any(), "text"]);
    let metadata = ObjectMeta { name: Some(name), ..ObjectMeta::default() };
    Ok(ObjectSet::new().with(&ConfigMap { metadata, data: Some(data), ..ConfigMap::default() }))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use remuda_core_v1::MockConfigMapCache;

    use super::*;

    #[test]
    fn the_entries_of_the_named_config_map_are_added() -> anyhow::Result<()> {
        let mut config_maps = MockConfigMapCache::new();
        config_maps.expect_get().withf(|_namespace, name| name == "extras").returning(|_, _| {
            let data = Some([("colour".into(), "blue".into())].into());
            Ok(Some(Arc::new(ConfigMap { data, ..ConfigMap::default() })))
        });
        let config_maps: ConfigMapCache = Arc::new(config_maps);
        let mut parent = {{ kind }}::new("hello", Default::default());
        parent.spec.entries_from = Some("extras".into());

        let children = children(&parent, &config_maps).expect("the ConfigMap exists");

        let data = children.get::<ConfigMap>("hello-text")?.and_then(|child| child.data);
        assert_eq!(data, Some([("colour".into(), "blue".into()), ("text".into(), "Hello".into())].into()));
        Ok(())
    }
}
