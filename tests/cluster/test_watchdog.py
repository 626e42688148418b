"""A stuck step is in test_deaths.py."""

import subprocess
import sys


def test_a_blocked_event_loop_ends_its_process():
    code = """if True:
        import asyncio, ctypes
        from baton.cluster import watchdog
        async def main():
            watchdog.LEAST_LOOP_SECONDS = 0
            asyncio.create_task(watchdog.keep_watch(1, lambda: None))
            await asyncio.sleep(1.5)
            print("idle is not stuck", flush=True)
            ctypes.PyDLL(None).sleep(60)
        asyncio.run(main())"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=30)
    assert (done.returncode, done.stdout) == (1, "idle is not stuck\n") and "in main" in done.stderr
