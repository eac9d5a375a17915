//! Letting another process on this host map a region.

use std::os::fd::OwnedFd;

use disagg_core::{Result, error};
use serde::{Deserialize, Serialize};

use crate::{Device, Region, cuda, host};

/// How to map a region, given the files that go with it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Descriptor {
    backing: Backing,
    /// Where the region starts in its backing.
    offset: u64,
    len: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Backing {
    File,
    Cuda(CudaBacking),
}

/// GPU memory. The GPU is named by its UUID, since ordinals differ between processes.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum CudaBacking {
    /// A `cudaMalloc` allocation.
    Ipc { gpu: [u8; 16], handle: Vec<u8> },
    /// Consecutive VMM allocations of these sizes, with a file each.
    Vmm { gpu: [u8; 16], chunks: Vec<u64> },
}

pub(crate) type Files = Box<dyn Iterator<Item = Result<OwnedFd>> + Send>;

/// What a peer needs to map a region.
#[non_exhaustive]
pub struct Export {
    /// To be sent as a message.
    pub descriptor: Descriptor,
    /// To be passed in order. Each is opened when it is reached, since a pool may have thousands.
    pub files: Box<dyn Iterator<Item = Result<OwnedFd>> + Send>,
}

impl Region {
    /// Describes the region to another process, which can then write all of the allocations that it lies in.
    ///
    /// # Errors
    /// [`Unavailable`](disagg_core::ErrorKind::Unavailable), with the reason, for memory that cannot be shared.
    #[doc(hidden)]
    pub fn export(&self) -> Result<Export> {
        let (backing, offset, files): (_, _, Files) = match self.device() {
            Device::Host => {
                let (file, offset) = host::backing_file(self.addresses())?;
                (Backing::File, offset, Box::new(std::iter::once(Ok(file))))
            }
            Device::Cuda(ordinal) => {
                let (backing, offset, files) = cuda::export(ordinal, self)?;
                (Backing::Cuda(backing), offset, files)
            }
        };
        Ok(Export { descriptor: Descriptor { backing, offset, len: self.len() }, files })
    }

    /// Maps a peer's region so that `device` can reach it. `next_file` gives the exported files in order.
    ///
    /// # Errors
    /// If it cannot be mapped from `device`, or is smaller than the descriptor says.
    #[doc(hidden)]
    pub fn import(
        descriptor: &Descriptor,
        device: Device,
        next_file: &mut dyn FnMut() -> Result<OwnedFd>,
    ) -> Result<Self> {
        let Descriptor { backing, offset, len } = descriptor;
        let range = *offset
            ..offset.checked_add(*len).ok_or_else(|| error!(Protocol, "a shared region's size overflows"))?;
        match (backing, device) {
            (Backing::File, _) => host::map_file(next_file()?, range)?.reachable_from(device),
            (Backing::Cuda(backing), Device::Cuda(ordinal)) => {
                cuda::import(ordinal, backing, next_file)?.slice(range)
            }
            (Backing::Cuda(_), Device::Host) => {
                Err(error!(Unavailable, "a host cache cannot map GPU memory"))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn import(mut export: Export) -> Result<Region> {
        Region::import(&export.descriptor, Device::Host, &mut || export.files.next().unwrap())
    }

    #[test]
    fn a_slice_is_mapped_at_its_own_offset() {
        let whole = Region::allocate(Device::Host, 5 << 20).unwrap();
        let start = (3 << 20) + 13;
        import(whole.slice(start..start + 3).unwrap().export().unwrap()).unwrap().fill(9).unwrap();
        let mut bytes = [1; 5];
        whole.read(start - 1, &mut bytes).unwrap();
        assert_eq!(bytes, [0, 9, 9, 9, 0]);
    }

    #[test]
    fn a_descriptor_larger_than_its_file_is_refused() {
        let mut export = Region::allocate(Device::Host, 4096).unwrap().export().unwrap();
        export.descriptor.len += 4096;
        assert!(import(export).unwrap_err().to_string().contains("smaller"));
    }

    #[test]
    fn private_memory_says_why_it_cannot_be_shared() {
        let error = Region::allocate_private(4096).unwrap().export().err().unwrap();
        assert!(error.to_string().contains("not in a shared file mapping"), "{error}");
    }
}
