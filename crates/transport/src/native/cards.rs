//! Finds RDMA cards without loading a library.

use std::fs;
use std::path::Path;

/// An RDMA card that this process can open.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RdmaCard {
    /// Such as `mlx5_0`.
    pub name: String,
    /// Such as `efa` or `mlx5_core`. It is empty for a card in software.
    pub driver: String,
    /// Its ports, each as UCX names it: `mlx5_0:1`.
    pub ports: Vec<String>,
}

impl RdmaCard {
    /// Whether it is AWS's Elastic Fabric Adapter.
    pub fn is_efa(&self) -> bool {
        self.driver == "efa"
    }
}

/// The cards, by name.
pub fn rdma_cards() -> Vec<RdmaCard> {
    cards_under(Path::new("/"))
}

/// A container may list devices in sysfs that it cannot open, so this starts from `/dev`.
fn cards_under(root: &Path) -> Vec<RdmaCard> {
    let mut cards = Vec::new();
    for file in names_in(&root.join("dev/infiniband")).into_iter().filter(|file| file.starts_with("uverbs")) {
        let entry = root.join("sys/class/infiniband_verbs").join(file);
        let name = fs::read_to_string(entry.join("ibdev")).unwrap_or_default().trim().to_owned();
        let driver = fs::read_link(entry.join("device/driver")).unwrap_or_default();
        let ports = names_in(&root.join("sys/class/infiniband").join(&name).join("ports"));
        cards.push(RdmaCard {
            driver: driver.file_name().unwrap_or_default().to_string_lossy().into_owned(),
            ports: ports.iter().map(|port| format!("{name}:{port}")).collect(),
            name,
        });
    }
    cards.sort();
    cards
}

fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect()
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
            fs::write(device.with_file_name("ibdev"), format!("{driver}_0\n")).unwrap();
            fs::create_dir_all(root.path().join(format!("sys/class/infiniband/{driver}_0/ports/1"))).unwrap();
            std::os::unix::fs::symlink(format!("../../bus/pci/drivers/{driver}"), device.join("driver"))
                .unwrap();
        }
        assert!(cards_under(root.path()).is_empty());
        let files = root.path().join("dev/infiniband");
        fs::create_dir_all(&files).unwrap();
        for file in ["uverbs0", "rdma_cm"] {
            fs::write(files.join(file), "").unwrap();
        }
        let card = RdmaCard { name: "efa_0".into(), driver: "efa".into(), ports: vec!["efa_0:1".into()] };
        assert_eq!(cards_under(root.path()), [card]);
    }
}
