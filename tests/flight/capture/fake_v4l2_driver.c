/* An LD_PRELOAD library that presents a regular file as a 640x480 YUYV V4L2 camera whose buffers
   map that file. After each open it returns FRAMES_PER_OPEN frames, then stalls. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/videodev2.h>
#include <time.h>
#include <unistd.h>

enum {
    WIDTH = 640,
    HEIGHT = 480,
    FRAME_BYTES = WIDTH * HEIGHT * 2,
    BUFFER_COUNT = 8,
    FRAMES_PER_OPEN = 10,
};
static int frame_count;

int ioctl(int fd, unsigned long request, void *argument) {
    struct v4l2_buffer *buffer = argument;
    struct timespec now;
    if (_IOC_TYPE(request) != 'V') {
        int (*libc_ioctl)(int, unsigned long, void *) = dlsym(RTLD_NEXT, "ioctl");
        return libc_ioctl(fd, request, argument);
    }
    switch ((unsigned)request) {
    case VIDIOC_QUERYCAP:
        ((struct v4l2_capability *)argument)->capabilities =
            V4L2_CAP_VIDEO_CAPTURE | V4L2_CAP_STREAMING;
        frame_count = 0;
        return 0;
    case VIDIOC_G_FMT:
    case VIDIOC_S_FMT:
        ((struct v4l2_format *)argument)->fmt.pix =
            (struct v4l2_pix_format){WIDTH, HEIGHT, V4L2_PIX_FMT_YUYV, V4L2_FIELD_NONE};
        return 0;
    case VIDIOC_REQBUFS:
        ((struct v4l2_requestbuffers *)argument)->count = BUFFER_COUNT;
        return 0;
    case VIDIOC_QUERYBUF:
        buffer->length = FRAME_BYTES;
        buffer->m.offset = 0;
        return 0;
    case VIDIOC_DQBUF:
        if (frame_count == FRAMES_PER_OPEN) {
            while (!(fcntl(fd, F_GETFL) & O_NONBLOCK)) pause();
            errno = EAGAIN;
            return -1;
        }
        usleep(30000);
        clock_gettime(CLOCK_MONOTONIC, &now);
        buffer->timestamp = (struct timeval){now.tv_sec, now.tv_nsec / 1000};
        buffer->index = frame_count++ % BUFFER_COUNT;
        buffer->bytesused = FRAME_BYTES;
        return 0;
    case VIDIOC_G_INPUT:
        *(int *)argument = 0;
        return 0;
    case VIDIOC_ENUMINPUT:
    case VIDIOC_G_PARM:
    case VIDIOC_QBUF:
    case VIDIOC_STREAMON:
    case VIDIOC_STREAMOFF:
        return 0;
    }
    errno = ENOTTY;
    return -1;
}
