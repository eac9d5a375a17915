//! Finds RDMA cards without loading a library.

use std::fs;
use std::path::Path;

/// The driver of each RDMA card that this process can open, such as `efa` or `mlx5_core`. It is empty for a card
/// in software.
pub fn rdma_drivers() -> Vec<String> {
    drivers_under(Path::new("/"))
}

/// A container may list devices in sysfs that it cannot open, so this starts from `/dev`.
fn drivers_under(root: &Path) -> Vec<String> {
    let mut drivers = Vec::new();
    for file in fs::read_dir(root.join("dev/infiniband")).into_iter().flatten().flatten() {
        let name = file.file_name();
        if name.as_encoded_bytes().starts_with(b"uverbs") {
            let link = root.join("sys/class/infiniband_verbs").join(name).join("device/driver");
            let driver = fs::read_link(link).unwrap_or_default();
            drivers.push(driver.file_name().unwrap_or_default().to_string_lossy().into_owned());
        }
    }
    drivers
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_cards_that_have_a_device_file_count() {
        let root = tempfile::tempdir().unwrap();
        for (card, driver) in [("uverbs0", "efa"), ("uverbs1", "mlx5_core")] {
            let device = root.path().join("sys/class/infiniband_verbs").join(card).join("device");
            fs::create_dir_all(&device).unwrap();
            std::os::unix::fs::symlink(format!("../../bus/pci/drivers/{driver}"), device.join("driver"))
                .unwrap();
        }
        assert!(drivers_under(root.path()).is_empty());
        let files = root.path().join("dev/infiniband");
        fs::create_dir_all(&files).unwrap();
        for file in ["uverbs0", "rdma_cm"] {
            fs::write(files.join(file), "").unwrap();
        }
        assert_eq!(drivers_under(root.path()), ["efa"]);
    }
}
