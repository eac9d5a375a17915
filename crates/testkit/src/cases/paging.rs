//! Gives requests their pages: shuffled, and with holes where no token is needed.

use disagg_core::cache::{BlockList, Description, Pages};
use disagg_core::model::LifeCycle;
use fastrand::Rng;

/// The pages of one rank that no request has.
pub(super) struct FreePages(Vec<Vec<u32>>);

impl FreePages {
    pub fn new(rng: &mut Rng, rank: &Description) -> Self {
        let mut lists: Vec<_> =
            rank.table().groups.iter().map(|group| Vec::from_iter(0..group.blocks)).collect();
        for list in &mut lists {
            rng.shuffle(list);
        }
        Self(lists)
    }

    /// A page for each block in which `needs(life cycle, block size, token)`, and for some others.
    pub fn take(
        &mut self,
        rng: &mut Rng,
        rank: &Description,
        prompt: u32,
        needs: impl Fn(LifeCycle, u32, u32) -> bool,
    ) -> Pages {
        let lists = rank.table().groups.iter().zip(&mut self.0).enumerate().map(|(index, (group, free))| {
            let size = group.block_tokens;
            let split = rank.group_blocks(index);
            let blocks = group.life.rows_after(prompt).div_ceil(size);
            let lives: Vec<_> = rank
                .held()
                .filter(|(buffer, placement, _)| placement.group == index && !buffer.one_sided)
                .map(|(buffer, ..)| buffer.life)
                .collect();
            let page = |ordinal: u32| {
                let mut tokens = ordinal * size..(ordinal + 1) * size;
                let needed = tokens.any(|token| lives.iter().any(|&life| needs(life, size, token)));
                // A page for a needed block of another context-parallel rank would ask for that block.
                let has_page = if needed { ordinal % split.of == split.index } else { rng.bool() };
                if has_page { free.pop() } else { None }
            };
            (0..blocks).map(page).collect::<BlockList>()
        });
        Pages::new(prompt, lists)
    }
}
