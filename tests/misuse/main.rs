//! Mistakes that users make. After each `expect:` stands text that the compiler must print for the line below.

mod first_handler;
mod fixed;

#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct WidgetSpec {}

mod a_path_for_a_kind {
    // expect: import each kind, since it must be a single name
    remuda_generic::api_group! { pod: k8s_openapi::api::core::v1::Pod }
}

mod no_accessor_name {
    // expect: api_group! takes entries such as `config_map: ConfigMap,`
    remuda_generic::api_group! { ConfigMap }
}

mod the_spec_for_the_kind {
    use crate::WidgetSpec;
    // expect: `WidgetSpec` is not a Kubernetes kind
    remuda_generic::api_group! { widget: WidgetSpec }
}

mod a_status_for_a_kind_without_one {
    use remuda_core_v1::{ConfigMap, PodStatus};
    // expect: no field `status` on type `&mut ConfigMap`
    remuda_generic::api_group! { config_map: ConfigMap { status: PodStatus } }
}

mod the_status_of_another_kind {
    use remuda_core_v1::{Node, PodStatus};
    // expect: expected `&mut Option<PodStatus>`, found `&mut Option<NodeStatus>`
    remuda_generic::api_group! { node: Node { status: PodStatus } }
}

mod a_condition_for_a_status_without_any {
    use remuda_core_v1::{prelude::*, register_persistent_volume_status_handler as register};

    fn misuse(volumes: &remuda_core_v1::PersistentVolumeController) {
        // expect: `PersistentVolumeStatus` has no conditions
        register(volumes, Cond::new("Ready"), "check", async |_, status| Ok(status));
    }
}
