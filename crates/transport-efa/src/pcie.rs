//! Finds the NICs that are nearest to a GPU, from the device tree in sysfs.

use std::fs;
use std::path::Path;

/// Nearer sorts first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Distance {
    /// Below one root complex, with the lowest common bridge so many levels above the GPU.
    Levels(usize),
    SameNumaNode,
    Far,
}

/// Those of `nics` that are nearest to `gpu`, or all of them if the tree does not tell.
pub fn nearest<T>(sysfs: &Path, gpu: &str, mut nics: Vec<T>, address: impl Fn(&T) -> Option<&str>) -> Vec<T> {
    let locate = |address: &str| sysfs.join("bus/pci/devices").join(address).canonicalize().ok();
    let Some(gpu) = locate(gpu) else { return nics };
    let distance = |nic: &T| address(nic).and_then(locate).map_or(Distance::Far, |nic| distance(&gpu, &nic));
    let least = nics.iter().map(distance).min();
    nics.retain(|nic| Some(distance(nic)) == least);
    nics
}

fn distance(gpu: &Path, nic: &Path) -> Distance {
    // A root complex is named like `pci0000:10`, and what lies below it like `0000:10:01.0`.
    let is_pci =
        |folder: &&Path| folder.file_name().is_some_and(|name| name.as_encoded_bytes().contains(&b':'));
    let node = |device: &Path| fs::read_to_string(device.join("numa_node")).ok()?.trim().parse::<u32>().ok();
    match gpu.ancestors().take_while(is_pci).position(|bridge| nic.starts_with(bridge)) {
        Some(levels) => Distance::Levels(levels),
        None if node(gpu).is_some() && node(gpu) == node(nic) => Distance::SameNumaNode,
        None => Distance::Far,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_gets_the_nics_of_its_switch_or_else_its_root_or_else_its_numa_node() {
        let sysfs = tempfile::tempdir().unwrap();
        let devices = sysfs.path().join("bus/pci/devices");
        fs::create_dir_all(&devices).unwrap();
        for (path, node) in [
            ("pci0000:10/0000:10:01.0/0000:11:00.0/0000:12:00.0/0000:a0:00.0", 0),
            ("pci0000:10/0000:10:01.0/0000:11:00.0/0000:12:01.0/0000:01:00.0", 0),
            ("pci0000:10/0000:10:01.0/0000:11:00.0/0000:12:02.0/0000:02:00.0", 0),
            ("pci0000:10/0000:10:02.0/0000:03:00.0", 0),
            ("pci0000:10/0000:10:03.0/0000:a1:00.0", 0),
            ("pci0000:20/0000:20:01.0/0000:04:00.0", 1),
            ("pci0000:30/0000:30:01.0/0000:a2:00.0", 1),
            ("pci0000:40/0000:40:01.0/0000:a3:00.0", -1),
            ("pci0000:50/0000:50:01.0/0000:05:00.0", -1),
        ] {
            let device = sysfs.path().join("devices").join(path);
            fs::create_dir_all(&device).unwrap();
            fs::write(device.join("numa_node"), format!("{node}\n")).unwrap();
            std::os::unix::fs::symlink(&device, devices.join(device.file_name().unwrap())).unwrap();
        }
        // The last NIC is not in the tree, and nor is the last GPU.
        let nics = Vec::from_iter((1..=6).map(|bus| (bus, format!("0000:{bus:02x}:00.0"))));
        let all = &[1, 2, 3, 4, 5, 6][..];
        for (gpu, expected) in
            [("a0", &[1, 2][..]), ("a1", &[1, 2, 3]), ("a2", &[4]), ("a3", all), ("a4", all)]
        {
            let chosen = nearest(sysfs.path(), &format!("0000:{gpu}:00.0"), nics.clone(), |nic| Some(&nic.1));
            assert_eq!(Vec::from_iter(chosen.iter().map(|nic| nic.0)), expected, "GPU {gpu}");
        }
    }
}
