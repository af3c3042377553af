//! Java's default `SecureRandom`, which reads the kernel's generator ahead, and uses those bytes for 100 ms.

use std::time::{Duration, SystemTime};

use super::is_of_library;
use crate::image::Image;

/// `MAX_BUFFER_TIME`, and the millisecond that Java rounds off.
const BUFFER_LIFE: Duration = Duration::from_millis(101);

/// Returns once no JVM of the image would use what it had read before the step.
pub fn await_stale_buffers(image: &Image) {
    let age = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().saturating_sub(image.taken);
    let mut regions = image.living().flat_map(|living| &living.memory.regions).filter(|region| region.is_executable());
    if age < BUFFER_LIFE && regions.any(|region| is_of_library(region, &image.files, "libjvm.so")) {
        std::thread::sleep(BUFFER_LIFE - age);
    }
}
