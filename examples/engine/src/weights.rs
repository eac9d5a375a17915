//! Reads a safetensors file one tensor at a time, so that the whole file is never in memory.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Device, Tensor};
use safetensors::tensor::{Dtype, Metadata};

pub(crate) struct Weights {
    file: File,
    header: Metadata,
    data_start: u64,
}

impl Weights {
    /// Reads the header, and checks that the file is as long as the header says.
    pub fn open(path: &Path) -> Result<Self> {
        let mut file = File::open(path)?;
        let file_len = file.metadata()?.len();
        let mut prefix = [0; 8];
        file.read_exact(&mut prefix).context("it is not a safetensors file")?;
        let header_len = u64::from_le_bytes(prefix);
        ensure!(header_len < file_len, "it is not a safetensors file");
        let mut header = vec![0; usize::try_from(header_len)?];
        file.read_exact(&mut header)?;
        let header: Metadata = serde_json::from_slice(&header).context("its header is damaged")?;

        let data_start = file.stream_position()?;
        let expected = data_start.saturating_add(header.data_len() as u64);
        ensure!(file_len == expected, "it has {file_len} bytes, but its header describes {expected}");
        Ok(Self { file, header, data_start })
    }

    /// Reads the tensor `{module}.weight`, which must have this shape, as f32.
    pub fn read(&mut self, module: &str, shape: &[usize]) -> Result<Tensor> {
        let name = format!("{module}.weight");
        let info = self.header.info(&name).with_context(|| format!("it has no tensor {name}"))?;
        ensure!(info.shape == shape, "{name} has shape {:?}, but the config implies {shape:?}", info.shape);
        let dtype = match info.dtype {
            Dtype::BF16 => DType::BF16,
            Dtype::F16 => DType::F16,
            Dtype::F32 => DType::F32,
            other => bail!("{name} is {other:?}, but this engine reads only BF16, F16 and F32"),
        };
        let (start, end) = info.data_offsets;
        let mut bytes = vec![0; end - start];
        self.file.seek(SeekFrom::Start(self.data_start + start as u64))?;
        self.file.read_exact(&mut bytes)?;
        Ok(Tensor::from_raw_buffer(&bytes, dtype, shape, &Device::Cpu)?.to_dtype(DType::F32)?)
    }
}
