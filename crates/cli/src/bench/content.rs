//! Gives each request its own bytes, and checks a whole pool against them.
//!
//! It reads the page table and nothing of the planner. Every pool of the manager is an array of slots, which
//! it visits a window at a time, so that the same code serves the host and the GPU.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use disagg_transceiver::{Buffer, KvCache, LifeCycle, Pages, Placement, Region, Result, RowParts};

use super::values::{Content, mix};
use crate::failed;

/// What every byte that no transfer may touch holds.
pub const MARKER: u8 = 0xA5;
/// Small enough for the cache; on a GPU, large enough to make each copy worth its call.
const HOST_WINDOW_BYTES: u64 = 1 << 20;
const GPU_WINDOW_BYTES: u64 = 8 << 20;
const MAX_THREADS: usize = 4;

/// Each thread's buffer. They are taken once, so that they do not count as the rank's growth.
static WINDOWS: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());

/// A request, and the pages that this rank has for it.
pub struct Allocation {
    pub id: u64,
    pub content: Content,
    pub pages: Pages,
}

/// Allocates the threads' buffers ahead of the measurements.
pub fn reserve(cache: &KvCache) {
    *idle_windows() = vec![vec![MARKER; window_bytes(cache) as usize]; MAX_THREADS];
}

fn idle_windows() -> MutexGuard<'static, Vec<Vec<u8>>> {
    WINDOWS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn window_bytes(cache: &KvCache) -> u64 {
    if cache.device().is_gpu() { GPU_WINDOW_BYTES } else { HOST_WINDOW_BYTES }
}

pub fn fill(cache: &KvCache, requests: &[Allocation]) -> Result<()> {
    for_each_window(cache, requests, |pool, slots, bytes| {
        for (slot, bytes) in slots.clone().zip(bytes.chunks_mut(pool.slot_bytes as usize)) {
            pool.for_each_row(slot, |_, _| true, |row| row.write(bytes));
        }
        pool.region.clone().ready().write(slots.start * pool.slot_bytes, bytes)?;
        Ok(None)
    })?;
    Ok(())
}

/// Describes the first wrong byte, if there is one, and leaves only the marker behind.
pub fn check_and_wipe(
    cache: &KvCache,
    requests: &[Allocation],
    cached_tokens: u32,
) -> Result<Option<String>> {
    let is_wanted = |held: &HeldBuffer, PromptToken { token, prompt_tokens }| {
        // Only whole blocks of the cached prefix are skipped.
        let is_new =
            token >= held.buffer.life.rows_after(cached_tokens) / held.block_tokens * held.block_tokens;
        match held.buffer.life {
            LifeCycle::PerRequest => true,
            LifeCycle::Window { tokens, sinks } => {
                is_new && (token < sinks || prompt_tokens - token < tokens)
            }
            LifeCycle::Chunked { tokens } => is_new && token / tokens == prompt_tokens / tokens,
            _ => is_new,
        }
    };
    let wrong = for_each_window(cache, requests, |pool, slots, bytes| {
        // Waiting for the GPU would hide a copy that was reported before its end.
        pool.region.clone().ready().read(slots.start * pool.slot_bytes, bytes)?;
        let mut wrong = None;
        for (slot, bytes) in slots.zip(bytes.chunks(pool.slot_bytes as usize)) {
            let mut was_granted = false;
            pool.for_each_row(slot, is_wanted, |row| {
                was_granted = true;
                if !row.is_in(bytes) {
                    wrong.get_or_insert_with(|| {
                        format!(
                            "request {}, {}, head {}, token {} is wrong",
                            row.request, row.buffer, row.head, row.token
                        )
                    });
                }
            });
            if !was_granted && bytes.iter().fold(0, |differences, byte| differences | (byte ^ MARKER)) != 0 {
                wrong.get_or_insert_with(|| format!("page {slot}, which no request wanted, was written"));
            }
        }
        Ok(wrong)
    })?;
    wipe(cache)?;
    Ok(wrong)
}

pub fn wipe(cache: &KvCache) -> Result<()> {
    cache.regions().iter().try_for_each(|region| region.clone().ready().fill(MARKER))
}

/// One region, and who has each of its slots.
struct Pool<'a> {
    region: &'a Region,
    slot_bytes: u64,
    buffers: Vec<HeldBuffer<'a>>,
    owners: Vec<Option<Owner>>,
}

/// This rank's part of one buffer.
struct HeldBuffer<'a> {
    buffer: &'a Buffer,
    placement: &'a Placement,
    heads: Range<u32>,
    block_tokens: u32,
}

/// A token's position, and the length of its prompt.
struct PromptToken {
    token: u32,
    prompt_tokens: u32,
}

#[derive(Clone, Copy)]
struct Owner {
    request: u64,
    content: Content,
    prompt_tokens: u32,
    group: usize,
    ordinal: u32,
}

/// One token of one head.
struct Row<'a> {
    request: u64,
    buffer: &'a Buffer,
    head: u32,
    token: u32,
    content: &'a [u8],
    /// Where it starts in the slot.
    start: usize,
    parts: RowParts,
}

impl Row<'_> {
    /// Each part, and its place in the slot.
    fn parts(&self) -> impl Iterator<Item = (&[u8], usize)> {
        self.content.chunks(self.parts.bytes as usize).zip((self.start..).step_by(self.parts.stride as usize))
    }

    /// A call to copy a part of one or two bytes would take longer than a loop.
    fn write(&self, slot: &mut [u8]) {
        for (part, start) in self.parts() {
            match *part {
                [first] => slot[start] = first,
                [first, second] => slot[start..start + 2].copy_from_slice(&[first, second]),
                _ => slot[start..start + part.len()].copy_from_slice(part),
            }
        }
    }

    fn is_in(&self, slot: &[u8]) -> bool {
        self.parts().all(|(part, start)| match *part {
            [first] => slot[start] == first,
            [first, second] => slot[start..start + 2] == [first, second],
            _ => slot[start..start + part.len()] == *part,
        })
    }
}

impl<'a> Pool<'a> {
    fn new(cache: &'a KvCache, index: usize, requests: &[Allocation]) -> Self {
        let rank = cache.description();
        let region = &cache.regions()[index];
        let held = rank.held().filter(|(_, placement, _)| placement.region == index);
        let buffers: Vec<_> = held
            .map(|(buffer, placement, group)| HeldBuffer {
                buffer,
                placement,
                heads: rank.holding().heads(buffer),
                block_tokens: group.block_tokens,
            })
            .collect();
        let slot_bytes = buffers.first().map_or(region.len(), |held| held.placement.strides.block);
        let mut owners = vec![None; (region.len() / slot_bytes) as usize];
        for Allocation { id: request, content, pages } in requests {
            for (group, list) in pages.blocks().iter().enumerate() {
                if !buffers.iter().any(|held| held.placement.group == group) {
                    continue;
                }
                for (ordinal, block) in (0..).zip(list) {
                    let Some(block) = *block else { continue };
                    owners[block as usize] = Some(Owner {
                        request: *request,
                        content: *content,
                        prompt_tokens: pages.tokens(),
                        group,
                        ordinal,
                    });
                }
            }
        }
        Self { region, slot_bytes, buffers, owners }
    }

    /// Visits the rows of the prompt in one slot that `keep` accepts.
    fn for_each_row(
        &self,
        slot: u64,
        keep: impl Fn(&HeldBuffer, PromptToken) -> bool,
        mut visit: impl FnMut(Row),
    ) {
        let Some(Owner { request, content, prompt_tokens, group, ordinal }) = self.owners[slot as usize]
        else {
            return;
        };
        for held in self.buffers.iter().filter(|held| held.placement.group == group) {
            let HeldBuffer { buffer, placement, heads, block_tokens } = held;
            let seed = buffer
                .role
                .as_str()
                .bytes()
                .map(u64::from)
                .chain([request, buffer.layer.into()])
                .fold(1, mix);
            let mut values = vec![0; buffer.row_bytes() as usize];
            let rows = buffer.life.rows_after(prompt_tokens);
            let tokens = (ordinal * block_tokens..rows).zip(0..u64::from(*block_tokens));
            for (token, position) in tokens {
                if !keep(held, PromptToken { token, prompt_tokens }) {
                    continue;
                }
                for (local, head) in (0..).zip(heads.clone()) {
                    let start = (placement.offset
                        + local * placement.strides.head
                        + position * placement.strides.token) as usize;
                    content.generate(
                        mix(seed, u64::from(head) << 32 | u64::from(token)),
                        buffer.dtype,
                        &mut values,
                    );
                    let parts = placement.strides.parts_of(buffer.row_bytes());
                    visit(Row { request, buffer, head, token, content: &values, start, parts });
                }
            }
        }
    }
}

/// Calls `work` on a few threads, with slots of a pool and a buffer of their size, and gives one of its findings.
fn for_each_window(
    cache: &KvCache,
    requests: &[Allocation],
    work: impl Fn(&Pool, Range<u64>, &mut [u8]) -> Result<Option<String>> + Sync,
) -> Result<Option<String>> {
    let pools: Vec<_> = (0..cache.regions().len()).map(|index| Pool::new(cache, index, requests)).collect();
    let windows = pools.iter().flat_map(|pool| {
        let slots = pool.owners.len() as u64;
        let step = (window_bytes(cache) / pool.slot_bytes).max(1);
        (0..slots).step_by(step as usize).map(move |first| (pool, first..slots.min(first + step)))
    });
    let windows = windows.collect::<Vec<_>>();
    let next = AtomicU64::new(0);
    let take_windows = || -> Result<_> {
        let mut bytes = idle_windows().pop().unwrap_or_default();
        let mut finding = None;
        while let Some((pool, slots)) = windows.get(next.fetch_add(1, Ordering::Relaxed) as usize) {
            bytes.resize(((slots.end - slots.start) * pool.slot_bytes) as usize, 0);
            finding = finding.or(work(pool, slots.clone(), &mut bytes)?);
        }
        idle_windows().push(bytes);
        Ok(finding)
    };
    let threads =
        std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS).min(windows.len());
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..threads).map(|_| scope.spawn(take_windows)).collect();
        let mut first_finding = None;
        for thread in threads {
            let finding = thread.join().map_err(|_| failed("a checker panicked"))??;
            first_finding = first_finding.or(finding);
        }
        Ok(first_finding)
    })
}

#[cfg(test)]
mod tests {
    use disagg_transceiver::{DType, KvCacheManager, Model, Role};

    use super::*;

    /// The verdict on a cache that holds request 7, after `spoil`.
    fn verdict(
        checked_as: u64,
        cached_tokens: u32,
        spoil: impl Fn(&KvCacheManager, &Pages),
    ) -> Option<String> {
        let model = Model::attention(2, 2, 5, DType::Bf16).unwrap();
        let cache = KvCacheManager::builder(&model).block_tokens(4).capacity_prompts(2, 10).build().unwrap();
        let pages = cache.allocate(10).unwrap();
        let free = cache.allocate(10).unwrap();
        fill(&cache, &[Allocation { id: 7, content: Content::Normal, pages: pages.clone() }]).unwrap();
        for (layer, role) in [0, 1].into_iter().flat_map(|layer| [(layer, Role::KEY), (layer, Role::VALUE)]) {
            cache.write(&free, layer, &role, 0, &[MARKER; 12 * 20]).unwrap();
        }
        spoil(&cache, &free);
        check_and_wipe(
            &cache,
            &[Allocation { id: checked_as, content: Content::Normal, pages }],
            cached_tokens,
        )
        .unwrap()
    }

    #[test]
    fn the_check_passes_only_the_right_bytes_in_the_right_pages() {
        assert_eq!(verdict(7, 0, |_, _| ()), None);
        assert!(verdict(8, 0, |_, _| ()).unwrap().contains("is wrong"));
        assert!(verdict(7, 4, |_, _| ()).unwrap().contains("no request wanted"));
        let stray = verdict(7, 0, |cache, free| cache.write(free, 1, &Role::VALUE, 11, &[0; 20]).unwrap());
        assert!(stray.unwrap().contains("no request wanted"));
        let flipped = verdict(7, 0, |cache, _| {
            let mut byte = [0];
            cache.regions()[0].read(49, &mut byte).unwrap();
            cache.regions()[0].write(49, &[byte[0] ^ 1]).unwrap();
        });
        assert_eq!(flipped.unwrap(), "request 7, layer 0 key, head 1, token 0 is wrong");
    }
}
