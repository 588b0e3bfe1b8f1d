//! Clean-up that must also run when a future is cancelled, as when the Lease is lost.

/// Calls its function when it is dropped.
pub(crate) struct OnDrop<F: FnMut()>(pub F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}
