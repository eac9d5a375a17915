//! Chooses the network cards of a rank: those nearest to its GPU in the device tree of sysfs, and spare ones.

use std::fs;
use std::path::{Path, PathBuf};

/// Nearer sorts first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Distance {
    /// Below one root complex, with the lowest common bridge so many levels above the GPU.
    Levels(usize),
    SameNumaNode,
    Far,
}

/// The cards that a link tries.
#[derive(Debug, PartialEq, Eq)]
pub struct Choice<T> {
    /// There is at least one, if the rank has any.
    pub cards: Vec<T>,
    /// Whether they are not the best.
    pub is_spare: bool,
}

/// Where sysfs has the PCI device with this address.
pub fn pci_device(sysfs: &Path, address: &str) -> PathBuf {
    sysfs.join("bus/pci/devices").join(address)
}

/// Chooses among `cards`, each of which lies at the folder of sysfs that `place` gives.
///
/// Turn 0 takes those nearest to the GPU, or all if there is none or the tree does not tell. Each later turn takes one
/// card. Two ends that list their cards alike then take the same rail, which some fabrics need.
pub fn choose_cards<T: Clone>(
    mut cards: Vec<T>,
    gpu: Option<PathBuf>,
    turn: u32,
    place: impl Fn(&T) -> Option<PathBuf>,
) -> Choice<T> {
    let gpu = gpu.and_then(|gpu| gpu.canonicalize().ok());
    let distance_of = |card: &T| match (&gpu, place(card).and_then(|card| card.canonicalize().ok())) {
        (Some(gpu), Some(card)) => distance(gpu, &card),
        _ => Distance::Far,
    };
    let least = cards.iter().map(distance_of).min();
    let is_nearest = |card: &T| Some(distance_of(card)) == least;
    let turn = turn as usize % (cards.len() + 1);
    if turn == 0 {
        cards.retain(is_nearest);
        return Choice { cards, is_spare: false };
    }
    // The first card comes last, since of several that are equally near it is the one that was in use.
    let card = cards[turn % cards.len()].clone();
    let is_the_only_best = is_nearest(&card) && cards.iter().filter(|card| is_nearest(card)).count() == 1;
    Choice { cards: vec![card], is_spare: !is_the_only_best }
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
            let place = |address: &str| Some(pci_device(sysfs.path(), address));
            let chosen =
                choose_cards(nics.clone(), place(&format!("0000:{gpu}:00.0")), 0, |nic| place(&nic.1));
            assert_eq!(Vec::from_iter(chosen.cards.iter().map(|nic| nic.0)), expected, "GPU {gpu}");
        }
    }

    #[test]
    fn later_turns_take_each_card_alone_and_then_the_best_again() {
        let choose = |cards: &[u32], turn| {
            let choice = choose_cards(cards.to_vec(), None, turn, |_| None);
            (choice.cards, choice.is_spare)
        };
        let all = (vec![0, 1, 2], false);
        let expected = [all.clone(), (vec![1], true), (vec![2], true), (vec![0], true), all];
        assert_eq!([0, 1, 2, 3, 4].map(|turn| choose(&[0, 1, 2], turn)), expected);
        assert_eq!([choose(&[7], 1), choose(&[], 1)], [(vec![7], false), (vec![], false)]);
    }
}
