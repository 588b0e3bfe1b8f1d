//! Parses the `depends-on` annotation of cli-utils, by which a manifest names the objects that must be ready first.

use std::sync::Arc;

/// Lists what a loaded object waits for, with commas between: `apps/namespaces/prod/Deployment/db`, or
/// `apiextensions.k8s.io/CustomResourceDefinition/gadgets.example.com`. The core group is empty.
pub const DEPENDS_ON_ANNOTATION: &str = "config.kubernetes.io/depends-on";

/// Names an object in any API version.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Dependency {
    pub group: String,
    pub kind: String,
    pub namespace: Option<String>,
    pub name: String,
    /// The item as it is written in the annotation.
    pub text: String,
}

/// Parses the annotation's value. `None` if it is absent or empty.
pub(crate) fn parse(annotation: Option<&str>) -> Result<Option<Arc<[Dependency]>>, String> {
    let items = annotation.unwrap_or_default().split(',').map(str::trim).filter(|item| !item.is_empty());
    let dependencies = (1..).zip(items).map(|(number, item)| {
        Dependency::parse(item).ok_or_else(|| {
            format!(
                "item {number} of {DEPENDS_ON_ANNOTATION} is neither GROUP/namespaces/NAMESPACE/KIND/NAME nor \
                 GROUP/KIND/NAME; the core group is empty, as in /namespaces/prod/Secret/db"
            )
        })
    });
    let dependencies: Arc<[_]> = dependencies.collect::<Result<_, _>>()?;
    Ok((!dependencies.is_empty()).then_some(dependencies))
}

impl Dependency {
    fn parse(text: &str) -> Option<Self> {
        let (group, namespace, kind, name) = match text.split('/').collect::<Vec<_>>()[..] {
            [group, kind, name] => (group, None, kind, name),
            [group, "namespaces", namespace, kind, name] if !namespace.is_empty() => {
                (group, Some(namespace), kind, name)
            }
            _ => return None,
        };
        (!kind.is_empty() && !name.is_empty()).then(|| Self {
            group: group.to_owned(),
            kind: kind.to_owned(),
            namespace: namespace.map(str::to_owned),
            name: name.to_owned(),
            text: text.to_owned(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_forms_are_read_whatever_the_spacing() {
        let read = parse(Some(" /namespaces/a/Secret/db ,\n rbac.authorization.k8s.io/ClusterRole/x:y,\n"));
        let read = read.unwrap().unwrap();
        let parts: Vec<_> =
            read.iter().map(|it| (&*it.group, it.namespace.as_deref(), &*it.kind, &*it.name)).collect();
        assert_eq!(
            parts,
            [("", Some("a"), "Secret", "db"), ("rbac.authorization.k8s.io", None, "ClusterRole", "x:y")]
        );
        assert_eq!(read[0].text, "/namespaces/a/Secret/db");
        assert_eq!(parse(Some(" ")), Ok(None));
    }

    #[test]
    fn any_other_form_is_refused_by_its_position() {
        for bad in ["Secret/db", "/spaces/a/Secret/db", "/namespaces//Secret/db", "apps//db", "/a/b/c"] {
            assert!(
                parse(Some(&format!("/Namespace/a,{bad}"))).unwrap_err().starts_with("item 2 of"),
                "{bad}"
            );
        }
    }
}
