//! Controllers for the API group storage.k8s.io/v1. Start with [`new`].

pub use k8s_openapi::api::storage::v1::{
    CSIDriver, CSINode, StorageClass, VolumeAttachment, VolumeAttachmentStatus,
};
pub use remuda_generic as generic;

generic::api_group! {
    csi_driver: CSIDriver,
    csi_node: CSINode,
    storage_class: StorageClass,
    volume_attachment: VolumeAttachment { status: VolumeAttachmentStatus },
}

/// What nearly every controller uses.
pub mod prelude {
    pub use remuda_generic::prelude::*;

    pub use crate::Interface as _;
}
