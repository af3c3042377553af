//! Between file trees in the store and the layers of overlayfs: trees become lower layers, and upper layers trees.

mod changes;
mod layers;
mod watcher;

pub use changes::{Changes, Suspects};
pub use layers::{Layers, Stack};
pub use watcher::Watcher;

const OPAQUE: &str = "user.overlay.opaque";
