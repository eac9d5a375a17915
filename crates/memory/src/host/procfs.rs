//! What the kernel says of this process's memory.

use std::fs;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;

use disagg_core::{Result, error};

/// What can be allocated without swapping, within the control group's limit.
pub(crate) fn free_bytes() -> u64 {
    let field = |path: &str, key: &str| {
        let text = fs::read_to_string(path).ok()?;
        text.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse::<u64>().ok())
    };
    let machine = field("/proc/meminfo", "MemAvailable:").map(|kib| kib << 10);
    let group = field("/sys/fs/cgroup/memory.max", "").map(|limit| {
        let used = ["anon ", "shmem "].map(|key| field("/sys/fs/cgroup/memory.stat", key).unwrap_or(0));
        limit.saturating_sub(used.iter().sum())
    });
    machine.into_iter().chain(group).min().unwrap_or(u64::MAX)
}

/// The file whose shared mapping holds `addresses`, and their offset in it. Looking it up, rather than being
/// told, serves an engine's own memfd as well as ours.
pub(crate) fn backing_file(addresses: Range<u64>) -> Result<(OwnedFd, u64)> {
    let maps = fs::read("/proc/self/maps")
        .map_err(|cause| error!(Unavailable, "cannot read /proc/self/maps: {cause}"))?;
    let mapping = find(&String::from_utf8_lossy(&maps), &addresses);
    let mapping = mapping.ok_or_else(|| error!(Unavailable, "the memory is not in a shared file mapping"))?;
    let is_backing = |meta: fs::Metadata| (meta.dev(), meta.ino()) == mapping.file;
    let descriptors = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten().map(|entry| entry.path());
    let mut files = descriptors
        .filter(|path| fs::metadata(path).is_ok_and(is_backing))
        .filter_map(|path| fs::OpenOptions::new().read(true).write(true).open(path).ok());
    // The descriptor may have been closed and reused between the look and the opening.
    let file = files.find(|file| file.metadata().is_ok_and(is_backing));
    let file =
        file.ok_or_else(|| error!(Unavailable, "the file behind the shared memory is no longer open"))?;
    Ok((file.into(), mapping.offset + (addresses.start - mapping.addresses.start)))
}

#[derive(Debug, PartialEq)]
struct Mapping {
    addresses: Range<u64>,
    offset: u64,
    /// Device and inode.
    file: (u64, u64),
}

/// Advice and pinning split a mapping into several lines, which are joined again here.
fn find(maps: &str, addresses: &Range<u64>) -> Option<Mapping> {
    let mut mappings =
        maps.lines().filter_map(parse).skip_while(|mapping| !mapping.addresses.contains(&addresses.start));
    let mut found = mappings.next()?;
    while found.addresses.end < addresses.end {
        let end = found.addresses.end;
        let len = found.addresses.end - found.addresses.start;
        let next = mappings.next().filter(|next| {
            (next.addresses.start, next.offset, next.file) == (end, found.offset + len, found.file)
        })?;
        found.addresses.end = next.addresses.end;
    }
    Some(found)
}

fn parse(line: &str) -> Option<Mapping> {
    let hex = |text| u64::from_str_radix(text, 16).ok();
    let mut fields = line.split_whitespace();
    let (start, end) = fields.next()?.split_once('-')?;
    fields.next().filter(|access| access.starts_with("rw") && access.ends_with('s'))?;
    let offset = hex(fields.next()?)?;
    let (major, minor) = fields.next()?.split_once(':')?;
    let device = rustix::fs::makedev(hex(major)? as u32, hex(minor)? as u32);
    Some(Mapping { addresses: hex(start)?..hex(end)?, offset, file: (device, fields.next()?.parse().ok()?) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_one_continuous_shared_mapping_counts() {
        let maps = "1000-2000 rw-p 00000000 00:00 0\n2000-3000 rw-s 00004000 00:01 7 /memfd:a\n\
                    3000-4000 rw-s 00005000 00:01 7 /memfd:a\n4000-5000 rw-s 00000000 00:01 7 /memfd:a";
        assert_eq!(
            find(maps, &(0x2800..0x3800)),
            Some(Mapping { addresses: 0x2000..0x4000, offset: 0x4000, file: (1, 7) })
        );
        assert_eq!(find(maps, &(0x1800..0x2800)), None);
        assert_eq!(find(maps, &(0x3800..0x4800)), None);
    }
}
