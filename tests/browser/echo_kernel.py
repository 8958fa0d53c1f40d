"""A kernel that is not Python. Each cell prints all the code that the kernel has been sent."""

from ipykernel.kernelapp import IPKernelApp
from ipykernel.kernelbase import Kernel


class Echo(Kernel):
    implementation = banner = "echo"
    implementation_version = "1"
    language_info = {"name": "echo", "mimetype": "text/plain", "file_extension": ".txt"}  # noqa: RUF012
    heard = ()

    async def do_execute(self, code, silent, store_history=True, user_expressions=None, allow_stdin=False):
        self.heard += (code,)
        self.send_response(self.iopub_socket, "stream", {"name": "stdout", "text": repr(list(self.heard))})
        return {"status": "ok", "execution_count": self.execution_count, "payload": [], "user_expressions": {}}


if __name__ == "__main__":
    IPKernelApp.launch_instance(kernel_class=Echo)
